#include "graph/outline_functions.h"

#include <algorithm>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// A function's code takes a few instructions, some tens, or hundreds.
enum class Length : uint8_t { Short, Medium, Long };

Length length_of(const Graph& graph, const Node& node) {
  if (!node.op() || !node.op()->outlined) return Length::Short;
  const DataType dtype = graph[node.operands[0]].dtype;
  if (kindOf(dtype) < TypeKind::Floating) return Length::Short;
  if (node.has(Trait::LongCode)) return Length::Long;
  if (node.op()->result != Result::Floating && !node.has(Trait::MediumCode)) return Length::Short;
  return kindOf(dtype) == TypeKind::Complex ? Length::Long : Length::Medium;
}

}  // namespace

bool may_need_outlining(const Graph& graph) {
  int64_t count = 0;
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    const Length length = length_of(graph, node);
    return length == Length::Long || (length == Length::Medium && ++count > fitted::kMostFunctions);
  });
}

void outline_functions(Graph& graph, std::span<const Anchor> anchors, const std::vector<bool>& is_anchor) {
  std::vector<std::pair<NodeId, Length>> functions;
  for (const Flow& value : evaluate(graph, anchors, is_anchor).values) {
    const Length length = value.kind == FlowKind::Apply ? length_of(graph, graph[value.node]) : Length::Short;
    if (length != Length::Short) functions.emplace_back(value.node, length);
  }
  const bool takes_all = std::ssize(functions) > fitted::kMostFunctions;
  if (!takes_all &&
      std::ranges::count(functions, Length::Long, &std::pair<NodeId, Length>::second) <= fitted::kMostLongFunctions)
    return;
  for (const auto& [id, length] : functions) {
    const ElementwiseOp*& op = graph.nodes[id].as<attributes::Elementwise>().op;
    if ((takes_all || length == Length::Long) && op->outlined) op = op->outlined;
  }
}

}  // namespace nvfuser
