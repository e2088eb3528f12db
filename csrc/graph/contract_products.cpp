#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "graph/rewrites.h"

namespace nvfuser {
namespace {

/// The operands whose elements a node only moves, converts, negates or picks from.
std::span<const NodeId> passed_on(const Node& node) {
  const std::span<const NodeId> operands = node.operands;
  if (node.has(Trait::Moves | Trait::Picks)) return value_operands(node);
  if (node.kind == NodeKind::Gather) return operands.first(1);
  const auto* reduction = node.if_is<attributes::Reduction>();
  const bool passes =
      reduction ? reduction->op->has(Trait::Picks)
                : node.kind == NodeKind::Cast || node.kind == NodeKind::View || node.kind == NodeKind::Scatter;
  return passes ? operands : std::span<const NodeId>();
}

struct Lineage {
  /// Some of its elements may be rounded products.
  bool holds_product = false;
  /// It is equal for nodes that do the same arithmetic on the same inputs, wherever they take their elements from.
  size_t formula = 0;
};

std::vector<Lineage> lineages_of(const Graph& graph) {
  std::vector<Lineage> lineages;
  lineages.reserve(graph.size());
  for (const Node& node : graph.nodes) {
    const std::span<const NodeId> sources = passed_on(node);
    Lineage own{.holds_product = node.computes("mul") && kindOf(node.dtype) == TypeKind::Floating};
    for (const NodeId source : sources) own.holds_product |= lineages[source].holds_product;
    if (!sources.empty()) {
      own.formula = lineages[sources[0]].formula;
    } else {
      const auto* constant = node.if_is<attributes::Constant>();
      const auto* real = constant ? std::get_if<double>(&constant->value) : nullptr;
      size_t operands = 0;  // in any order
      for (const NodeId operand : node.operands) operands += lineages[operand].formula;
      const std::array<size_t, 4> parts = {std::hash<std::string_view>()(name_of(node)),
                                           static_cast<size_t>(node.argument),
                                           std::hash<double>()(real ? std::abs(*real) : 0), operands};
      own.formula = std::hash<std::string_view>()({reinterpret_cast<const char*>(parts.data()), sizeof parts});
    }
    lineages.push_back(own);
  }
  return lineages;
}

}  // namespace

Graph contract_products(Graph graph) {
  const std::vector<int> uses = graph.use_counts();
  const std::vector<Lineage> lineages = lineages_of(graph);
  // For each formula, how many of its products have to be rounded.
  std::unordered_map<size_t, int> rounded;
  std::vector<std::pair<NodeId, size_t>> candidates;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (kindOf(node.dtype) != TypeKind::Floating) continue;
    if (node.computes("mul")) ++rounded[lineages[id].formula];
    if (!node.computes("add") && !node.computes("sub")) continue;
    for (const size_t side : {0, 1}) {
      const NodeId term = node.operands[side];
      if (!graph[term].computes("mul") || uses[term] != 1 || graph[term].shape != node.shape) continue;
      // Two equal products cancel only if both are rounded.
      if (lineages[node.operands[1 - side]].holds_product) continue;
      --rounded[lineages[term].formula];
      candidates.emplace_back(id, side);
    }
  }
  for (const auto& [id, side] : candidates) {
    Node& sum = graph.nodes[id];
    if (rounded[lineages[sum.operands[side]].formula] > 0) continue;
    const Node& term = graph[sum.operands[side]];
    sum.as<attributes::Elementwise>().op = &op_named(sum.computes("add") ? "fma"
                                                     : side == 0         ? "fma_minus"
                                                                         : "minus_fma");
    sum.operands = {term.operands[0], term.operands[1], sum.operands[1 - side]};
  }
  for (const Node& sum : graph.nodes) {
    if (!sum.reduces_by("sum") || kindOf(sum.dtype) != TypeKind::Floating) continue;
    Node& term = graph.nodes[sum.operands[0]];
    // Squares cannot cancel, so nothing magnifies what their rounding would have changed.
    if (term.computes("mul") && term.operands[0] == term.operands[1] && uses[sum.operands[0]] == 1)
      term.as<attributes::Elementwise>().stays_unrounded = true;
  }
  return graph;
}

}  // namespace nvfuser
