#include "passes/rewrites.h"

namespace nvfuser {

Graph contract_products(Graph graph) {
  const std::vector<int> uses = graph.use_counts();
  const auto is_op = [](const Node& node, std::string_view name) {
    return node.kind == NodeKind::Elementwise && node.op->name == name;
  };
  for (Node& sum : graph.nodes) {
    const bool subtracts = is_op(sum, "sub");
    if (kindOf(sum.dtype) != TypeKind::Floating || !(subtracts || is_op(sum, "add"))) continue;
    for (const size_t side : {0, 1}) {
      const Node& term = graph[sum.operands[side]];
      if (!is_op(term, "mul") || uses[sum.operands[side]] != 1 || term.shape != sum.shape) continue;
      sum.op = &op_named(!subtracts ? "fma" : side == 0 ? "fma_minus" : "minus_fma");
      sum.operands = {term.operands[0], term.operands[1], sum.operands[1 - side]};
      break;
    }
  }
  for (const Node& sum : graph.nodes) {
    if (sum.kind != NodeKind::Reduce || sum.op->name != "add" || kindOf(sum.dtype) != TypeKind::Floating) continue;
    Node& term = graph.nodes[sum.operands[0]];
    term.stays_unrounded = name_of(term) == "mul" && uses[sum.operands[0]] == 1;
  }
  return graph;
}

}  // namespace nvfuser
