#include "graph/rewrites.h"

namespace nvfuser {

Graph average_in_float(Graph graph) {
  for (Node& node : graph.nodes) {
    if (node.kind != NodeKind::Cast || node.dtype != DataType::Float) continue;
    const Node& quotient = graph[node.operands[0]];
    if (name_of(quotient) != "sum_over_count") continue;
    const Node& sum = graph[quotient.operands[0]];
    if (sum.kind != NodeKind::Reduce) continue;
    const Node& widened = graph[sum.operands[0]];
    if (widened.kind != NodeKind::Cast || graph[widened.operands[0]].dtype != DataType::Float) continue;
    node.kind = NodeKind::Reduce;
    node.attributes = attributes::Reduction{&kMean, sum.reduction().axes};
    node.operands = widened.operands;
  }
  return graph;
}

}  // namespace nvfuser
