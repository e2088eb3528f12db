#include <algorithm>

#include "graph/rewrites.h"

namespace nvfuser {

Graph pass_loop_constants(Graph graph) {
  constexpr int64_t kManyScatters = 16;
  if (std::ranges::count(graph.nodes, NodeKind::Scatter, &Node::kind) < kManyScatters) return graph;
  const std::vector<int> uses = graph.use_counts();
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    const bool is_number =
        node.dtype == DataType::Float || node.dtype == DataType::Double || node.dtype == DataType::Int;
    if (node.kind == NodeKind::Constant && node.shape.empty() && is_number && uses[id] == 1)
      node.as<attributes::Constant>().is_dynamic = true;
  }
  return graph;
}

}  // namespace nvfuser
