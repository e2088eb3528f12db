#include "graph/float4.h"

#include <algorithm>
#include <utility>

#include "graph/composites.h"
#include "graph/views.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Each element's position in its pair.
NodeId add_positions(Graph& graph, const Shape& shape, const Index& position) {
  return add_view(graph, graph.add({.kind = NodeKind::Position, .dtype = DataType::Int32, .shape = {2}}), shape,
                  {{position}});
}

/// `split` has the two elements of each pair on its last axis. Returns those pairs, if they are some that were
/// unpacked.
std::optional<NodeId> as_viewed_pairs(Graph& graph, NodeId split, const Shape& shape) {
  Reach reach{split, coordinates_of(graph[split].shape)};
  const Index position = reach.coordinates.back();
  const auto step_down = [&](NodeId to) {
    const Reach below = through_views(graph, to).back();
    return Reach{below.node, substitute(below.coordinates, at_coordinates(reach.coordinates))};
  };
  bool is_copy = false;
  for (reach = step_down(split); graph[reach.node].op() && graph[reach.node].op()->result == Result::Moved;) {
    is_copy = true;
    reach = step_down(graph[reach.node].operands[0]);
  }
  if (!graph[reach.node].computes("unpack_float4")) return std::nullopt;
  const Reach pairs = step_down(graph[reach.node].operands[0]);
  const auto splits_pair = [&](const Index& coordinate) { return coordinate.mentions(position.as_symbol()); };
  if (step_down(graph[reach.node].operands[1]).coordinates[0] != position ||
      std::ranges::any_of(pairs.coordinates, splits_pair))
    return std::nullopt;
  const NodeId view = add_view(graph, pairs.node, shape, {pairs.coordinates});
  return is_copy ? graph.add_copy(view) : view;
}

}  // namespace

NodeId add_unpacked(Graph& graph, NodeId pairs, int64_t axis) {
  Shape shape = graph[pairs].shape;
  shape[axis] *= 2;
  require_countable("input", shape);
  if (product(shape) == 0) return graph.add(constant_node(DataType::Float4_e2m1fn, shape));
  std::vector<Index> coordinates = coordinates_of(shape);
  const Index along = std::exchange(coordinates[axis], coordinates[axis] / 2);
  const std::vector operands = {add_view(graph, pairs, shape, {coordinates}), add_positions(graph, shape, along % 2)};
  return graph.add(elementwise_node(op_named("unpack_float4"), DataType::Float4_e2m1fn, shape, operands));
}

NodeId add_packed(Graph& graph, std::string_view what, NodeId x, int64_t axis) {
  Shape shape = graph[x].shape;
  NVF_REQUIRE(shape[axis] % 2 == 0,
              "{}: two Float4 elements share each byte, so axis {} must have an even size, but got sizes {}", what,
              axis, shape);
  shape[axis] /= 2;
  if (product(shape) == 0) return graph.add(constant_node(DataType::Float4_e2m1fn_x2, shape));
  Shape with_pair = shape;
  with_pair.push_back(2);
  std::vector<Index> coordinates = coordinates_of(with_pair);
  const Index position = coordinates.back();
  coordinates.pop_back();
  coordinates[axis] = coordinates[axis] * 2 + position;
  const NodeId split = add_view(graph, x, with_pair, {coordinates});
  if (const std::optional<NodeId> viewed = as_viewed_pairs(graph, split, shape)) return *viewed;
  const std::vector operands = {split, add_positions(graph, with_pair, position)};
  const NodeId halves =
      graph.add(elementwise_node(op_named("place_float4"), DataType::Float4_e2m1fn_x2, with_pair, operands));
  return add_reduce(graph, reduction_named("pack"), halves, {std::ssize(shape)});
}

}  // namespace nvfuser
