#include "graph/summed_products.h"

#include <algorithm>

#include "graph/views.h"

namespace nvfuser {
namespace {

/// The tensor of type `narrow` that was widened and viewed to give this operand.
std::optional<Reach> narrow_source(const Graph& graph, NodeId operand, DataType narrow) {
  const Reach widened = through_views(graph, operand).back();
  const Node& cast = graph[widened.node];
  if (cast.kind != NodeKind::Cast || graph[cast.operands[0]].dtype != narrow) return std::nullopt;
  Reach source = through_views(graph, cast.operands[0]).back();
  source.coordinates = substitute(source.coordinates, at_coordinates(widened.coordinates));
  return source;
}

bool varies_along(const Reach& source, int64_t axis) {
  return std::ranges::any_of(source.coordinates,
                             [&](const Index& coordinate) { return coordinate.mentions(Symbol::coordinate(axis)); });
}

/// The axes of a `mul`, but for those of size 1, by their part in a product.
struct Roles {
  Shape batch;
  Shape rows;
  Shape columns;
};

/// Returns nothing unless they come in that order.
std::optional<Roles> roles_of(const Shape& shape, int64_t depth, const Reach& a, const Reach& b) {
  if (!varies_along(a, depth) || !varies_along(b, depth)) return std::nullopt;
  Roles roles;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis == depth || shape[axis] == 1) continue;
    const bool in_a = varies_along(a, axis);
    const bool in_b = varies_along(b, axis);
    if (in_a ? !roles.columns.empty() || (in_b && !roles.rows.empty()) : !in_b) return std::nullopt;
    (in_a && in_b ? roles.batch : in_a ? roles.rows : roles.columns).push_back(axis);
  }
  return roles.rows.empty() || roles.columns.empty() ? std::nullopt : std::optional(roles);
}

/// Views a source with one axis for each group of the `mul`'s axes.
NodeId add_matrices(Graph& graph, const Reach& source, const Shape& shape, const std::vector<Shape>& groups) {
  Shape sizes;
  std::vector<Index> at(shape.size());
  for (const Shape& axes : groups) {
    Shape extents;
    for (const int64_t axis : axes) extents.push_back(shape[axis]);
    const Index flat = Index::counter(Symbol::coordinate(sizes.size()), product(extents));
    for (size_t i = 0; const Index& coordinate : unflatten(flat, extents)) at[axes[i++]] = coordinate;
    sizes.push_back(product(extents));
  }
  return add_view(graph, source.node, sizes, {substitute(source.coordinates, at_coordinates(at))});
}

NodeId add_matmul_call(Graph& graph, NodeId a, NodeId b) {
  const DataType dtype = graph[a].dtype;
  const Shape shape = {graph[a].shape[0], graph[a].shape[1], graph[b].shape[2]};
  auto op = std::make_shared<LibraryOp>(
      LibraryOp{"matmul", {false, false, true}, {{dtype, shape, row_major_strides(shape)}}});
  // The last operand has a bit for each of the others.
  const NodeId present = graph.add(constant_node(DataType::Int, {}, int64_t{3}));
  const NodeId call = graph.add({NodeKind::Library, DataType::Bool, {}, {a, b, present}, attributes::Library{op}});
  return graph.add({NodeKind::Result, dtype, shape, {call}, attributes::Result{0, -1}});
}

std::optional<NodeId> add_product(Graph& graph, NodeId sum, DataType narrow) {
  if (!graph[sum].reduces_by("sum") || graph[sum].dtype != DataType::Float) return std::nullopt;
  const Shape summed = graph[sum].reduction().axes;
  const Node terms = graph[graph[sum].operands[0]];
  if (summed.size() != 1 || !terms.computes("mul")) return std::nullopt;
  std::optional<Reach> a = narrow_source(graph, terms.operands[0], narrow);
  std::optional<Reach> b = narrow_source(graph, terms.operands[1], narrow);
  if (!a || !b) return std::nullopt;
  if (!roles_of(terms.shape, summed[0], *a, *b)) std::swap(a, b);
  const std::optional<Roles> roles = roles_of(terms.shape, summed[0], *a, *b);
  if (!roles) return std::nullopt;
  const NodeId left = add_matrices(graph, *a, terms.shape, {roles->batch, roles->rows, summed});
  const NodeId right = add_matrices(graph, *b, terms.shape, {roles->batch, summed, roles->columns});
  const NodeId result = add_matmul_call(graph, left, right);
  return add_reshape(graph, result, graph[sum].shape);
}

}  // namespace

Graph call_summed_products(Graph graph) {
  return transform_nodes(std::move(graph), [](Graph& made, NodeId /*old_id*/, Node& node) {
    if (node.kind != NodeKind::Cast || (node.dtype != DataType::Half && node.dtype != DataType::BFloat16)) return;
    // The cast then changes nothing, and `simplify` drops it.
    node.operands[0] = add_product(made, node.operands[0], node.dtype).value_or(node.operands[0]);
  });
}

}  // namespace nvfuser
