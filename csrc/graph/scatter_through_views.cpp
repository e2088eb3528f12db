// A functional program writes into a view in three steps: it takes the view, scatters into that, and puts the result
// back where the view came from. One scatter can do it all, without a pass over the view.

#include <algorithm>
#include <utility>

#include "graph/rewrites.h"
#include "graph/views.h"

namespace nvfuser {
namespace {

std::vector<Index> composed(const std::vector<Index>& outer, const std::vector<Index>& inner) {
  return substitute(outer, at_coordinates(inner));
}

/// Offsets are compared because the digits of a reshape join up again only in a sum.
bool is_same_place(const std::vector<Index>& a, const std::vector<Index>& b, const Shape& shape) {
  const Shape strides = row_major_strides(shape);
  return offset_of(a, strides) == offset_of(b, strides);
}

/// `put` goes to `place` in some tensor that `is_whole` accepts. If it is the result of a scatter into just those
/// elements of that tensor, this returns the scatter that writes them there.
std::optional<Node> joined(const Graph& graph, const std::vector<int>& uses, NodeId put,
                           const std::vector<Index>& place, const std::function<bool(NodeId)>& is_whole) {
  const std::vector<Reach> above = through_views(graph, put);
  const Node& inner = graph[above.back().node];
  if (inner.kind != NodeKind::Scatter || inner.elements() != graph[put].elements()) return std::nullopt;
  // A second scatter for the other users could settle repeated indices differently.
  if (std::ranges::any_of(above, [&](const Reach& each) { return uses[each.node] > 1; })) return std::nullopt;
  for (const auto& [base, taken] : through_views(graph, inner.operands[0])) {
    if (!is_whole(base) || !is_same_place(composed(taken, above.back().coordinates), place, graph[base].shape))
      continue;
    Node scatter = inner;
    scatter.shape = graph[base].shape;
    scatter.operands[0] = base;
    auto& how = scatter.as<attributes::Scatter>();
    how.place = composed(taken, how.place);
    return scatter;
  }
  return std::nullopt;
}

}  // namespace

Graph scatter_through_views(Graph graph) {
  std::vector<int> uses = graph.use_counts();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::optional<Node> scatter;
    if (is_plain_view(node)) {
      // Its own users all get the one scatter.
      const int own_uses = std::exchange(uses[id], 1);
      scatter = joined(graph, uses, id, coordinates_of(node.shape),
                       [&](NodeId base) { return graph[base].shape == node.shape; });
      uses[id] = own_uses;
    } else if (node.kind == NodeKind::Scatter && node.operands.size() == 2) {
      scatter = joined(graph, uses, node.operands[1], node.as<attributes::Scatter>().place,
                       [&](NodeId base) { return base == node.operands[0]; });
    }
    if (!scatter) continue;
    scatter->tensor_name = node.tensor_name;
    graph.nodes[id] = std::move(*scatter);
  }
  return graph;
}

}  // namespace nvfuser
