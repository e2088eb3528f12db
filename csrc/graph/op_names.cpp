#include "graph/op_names.h"

#include <algorithm>
#include <array>

#include "support/require.h"

namespace nvfuser {
namespace {

std::string reduction_by(std::string_view combiner) {
  if (combiner == "mean") return "mean";
  return std::string(combiner == "add" ? "sum" : combiner == "mul" ? "prod" : combiner.substr(0, 3));
}

std::string elementwise_name(std::string_view name) {
  for (const std::string_view variant : {kOutlined, std::string_view("hardware_")}) {
    if (name.starts_with(variant)) name.remove_prefix(variant.size());
  }
  if (name == "sum_over_count") return "div";
  if (name == "set" || name == "segment_set") return "copy";
  if (name.starts_with("random_")) return name.starts_with("random_uniform") ? "uniform" : "normal";
  return std::string(name == "fma_minus" || name == "minus_fma" ? "fma" : name);
}

/// Nearly every kernel has these.
bool is_commonplace(const std::string& name) {
  constexpr std::array kNames = {"add", "sub", "mul", "fma", "neg", "where", "eq", "ne", "lt", "le", "gt", "ge"};
  return std::ranges::count(kNames, name) != 0;
}

}  // namespace

std::string op_name_of(const Node& node) {
  switch (node.kind) {
    case NodeKind::Elementwise:
      return elementwise_name(node.op->name);
    case NodeKind::Reduce:
    case NodeKind::Partial:
      return reduction_by(node.op->name);
    case NodeKind::Scan:
      return "cum" + reduction_by(node.op->name);
    case NodeKind::Position:
      return "iota";
    case NodeKind::View:
      if (node.operands.size() == 1) return "view";
      return node.maps.back().coordinates.empty() ? "pad" : "cat";
    case NodeKind::Library:
      return node.library->name;
    default:
      return std::string(name_of(node));
  }
}

std::string kernel_name(std::string_view kind, const Graph& graph, std::vector<NodeId> nodes) {
  constexpr size_t kMostOps = 5;
  std::ranges::sort(nodes);
  std::vector<std::string> ops;
  // Arithmetic on integers is usually for indices, so it names a kernel only if nothing else does.
  for (const bool takes_all : {false, true}) {
    for (const NodeId id : nodes) {
      const Node& node = graph[id];
      if (node.kind < NodeKind::Position || node.kind == NodeKind::Cast) continue;
      std::string name = op_name_of(node);
      const bool is_indexing = kindOf(node.dtype) <= TypeKind::Integer && (is_commonplace(name) || name == "iota");
      if (name != "copy" && name != "view" && (takes_all || !is_indexing) && std::ranges::count(ops, name) == 0)
        ops.push_back(std::move(name));
    }
    if (!ops.empty()) break;
  }
  if (ops.size() > kMostOps && !std::ranges::all_of(ops, is_commonplace)) std::erase_if(ops, is_commonplace);
  if (ops.empty()) ops.emplace_back("copy");
  ops.resize(std::min(ops.size(), kMostOps));
  return fmt::format("nvfuser_{}_{}", kind, fmt::join(ops, "_"));
}

}  // namespace nvfuser
