#include "graph/composites.h"

#include "graph/views.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

NodeId add_scan_in_one_go(Graph& graph, const ReductionOp& op, NodeId x, int64_t axis) {
  return graph.add({NodeKind::Scan, graph[x].dtype, graph[x].shape, {x}, attributes::Reduction{&op, {axis}}});
}

/// A sum starts from +0, so even that of one element has no -0.
NodeId add_reduction_of_one(Graph& graph, const ReductionOp& op, NodeId x) {
  const DataType dtype = graph[x].dtype;
  if (!op.has(Trait::Sums) || kindOf(dtype) < TypeKind::Floating) return graph.add_copy(x);
  const NodeId zero = graph.add(constant_node(dtype, {}, op.identity_in(dtype)));
  return graph.add(elementwise_node(op.combiner(), dtype, graph[x].shape, {x, zero}));
}

NodeId add_pad_along(Graph& graph, NodeId x, NodeId fill, int64_t axis, int64_t before, int64_t after) {
  Shape widths(2 * (graph[x].shape.size() - 1 - axis));
  widths.insert(widths.end(), {before, after});
  return add_pad(graph, x, fill, widths);
}

NodeId add_scan_in_stretches(Graph& graph, const ReductionOp& op, NodeId x, int64_t axis) {
  const DataType dtype = graph[x].dtype;
  const NodeId identity = graph.add(constant_node(dtype, {}, op.identity_in(dtype)));
  const int64_t excess = floor_mod(-graph[x].shape[axis], fitted::kScanStretch);
  const NodeId padded = add_pad_along(graph, x, identity, axis, 0, excess);
  const Shape whole = graph[padded].shape;
  Shape cut = whole;
  cut[axis] /= fitted::kScanStretch;
  cut.insert(cut.begin() + axis + 1, fitted::kScanStretch);
  const NodeId stretches = add_reshape(graph, padded, cut);

  const NodeId totals = add_reduce(graph, op, stretches, {axis + 1});
  const NodeId before = add_pad_along(graph, add_scan(graph, op, totals, axis), identity, axis, 1, -1);
  Shape is_new(cut.size());
  is_new[axis + 1] = 1;
  const std::vector operands = {add_expand(graph, "scan", add_broadcast(graph, before, is_new), cut),
                                add_scan_in_one_go(graph, op, stretches, axis + 1)};
  const NodeId joined = graph.add(elementwise_node(op.combiner(), dtype, cut, operands));
  return add_pad_along(graph, add_reshape(graph, joined, whole), identity, axis, 0, -excess);
}

/// The index as a function of the coordinate on `axis`, if it counts along that by even steps, below `extent`.
std::optional<Index> as_slice(const Graph& graph, NodeId index, int64_t axis, int64_t extent) {
  const Reach counted = through_views(graph, index).back();
  if (graph[counted.node].kind != NodeKind::Position) return std::nullopt;
  const Index& along = counted.coordinates[0];
  const bool is_even = graph[index].shape[axis] == 1
                           ? along.is_constant()
                           : along.terms().size() == 1 && along.scale_of(Symbol::coordinate(axis)) != 0;
  return is_even && along.range().min >= 0 && along.range().max < extent ? std::optional(along) : std::nullopt;
}

}  // namespace

NodeId add_reduce(Graph& graph, const ReductionOp& op, NodeId x, const Shape& axes) {
  const DataType dtype = graph[x].dtype;
  const Shape shape = without_axes(graph[x].shape, axes);
  if (graph[x].elements() == 0) return graph.add(constant_node(dtype, shape, op.identity_in(dtype)));
  if (op.has(Trait::Sums) && product(shape) == graph[x].elements()) x = add_reduction_of_one(graph, op, x);
  const int64_t count = graph[x].elements() / product(shape);
  const bool fits_vector = op.has(Trait::WithinVector) && axes == Shape{std::ssize(shape)} && count > 1 &&
                           count <= Node::kMostInVector && count == floor_pow2(count);
  return graph.add(
      {fits_vector ? NodeKind::VectorReduce : NodeKind::Reduce, dtype, shape, {x}, attributes::Reduction{&op, axes}});
}

NodeId add_scan(Graph& graph, const ReductionOp& op, NodeId x, int64_t axis) {
  const int64_t length = graph[x].shape[axis];
  if (length <= 1 || graph[x].elements() == 0) return add_reduction_of_one(graph, op, x);
  if (length >= fitted::kLongScan && graph[x].elements() / length < fitted::kFewScannedRows)
    return add_scan_in_stretches(graph, op, x, axis);
  return add_scan_in_one_go(graph, op, x, axis);
}

NodeId add_gather(Graph& graph, std::string_view op, NodeId x, int64_t axis, NodeId index) {
  const Shape& offered = graph[x].shape;
  const Shape& shape = graph[index].shape;
  for (int64_t other = 0; other < std::ssize(shape); ++other) {
    NVF_REQUIRE(other == axis || shape[other] <= offered[other],
                "{}: an index of sizes {} is larger than the tensor of sizes {} on axis {}", op, shape, offered, other);
  }
  NVF_REQUIRE(offered[axis] > 0 || product(shape) == 0, "{}: axis {} is empty, so every index is out of range", op,
              axis);
  return graph.add({NodeKind::Gather, graph[x].dtype, shape, {x, index}, attributes::Indexed{axis}});
}

NodeId add_scatter(Graph& graph, NodeId x, int64_t axis, NodeId index, NodeId source, const ReductionOp* combiner,
                   bool is_reproducible) {
  const Shape shape = graph[x].shape;
  const Shape written = graph[index].shape;
  if (product(written) == 0) return graph.add_copy(x);
  const Shape offered = graph[source].shape.empty() ? written : graph[source].shape;
  for (int64_t other = 0; other < std::ssize(shape); ++other) {
    NVF_REQUIRE(written[other] <= offered[other] && (other == axis || written[other] <= shape[other]),
                "scatter: on axis {}, an index of sizes {} is larger than the tensor of sizes {} or src of sizes {}",
                other, written, shape, graph[source].shape);
  }
  NVF_REQUIRE(shape[axis] > 0, "scatter: axis {} is empty, so every index is out of range", axis);
  source =
      add_view(graph, source, written, graph[source].shape.empty() ? IndexMap() : IndexMap{coordinates_of(written)});
  if (const std::optional<Index> along = combiner ? std::nullopt : as_slice(graph, index, axis, shape[axis])) {
    attributes::Scatter slice{coordinates_of(written)};
    slice.place[axis] = *along;
    return graph.add({NodeKind::Scatter, graph[x].dtype, shape, {x, source}, std::move(slice)});
  }
  attributes::Scatter how{coordinates_of(shape), axis, shape[axis], combiner, is_reproducible};
  return graph.add({NodeKind::Scatter, graph[x].dtype, shape, {x, source, index}, std::move(how)});
}

NodeId add_random(Graph& graph, std::string_view distribution, DataType dtype, const Shape& shape, NodeId seed,
                  NodeId offset) {
  if (product(shape) == 0) return graph.add(constant_node(dtype, shape));
  // As index expressions, the simplifier can see that neighbouring elements share a Philox counter, and so one call.
  const int64_t per_call = Node::kVectorBytes / dataTypeSize(dtype);
  const Index position = offset_of(coordinates_of(shape), row_major_strides(shape));
  const NodeId positions = graph.add({.kind = NodeKind::Position, .dtype = DataType::Int, .shape = {product(shape)}});
  const NodeId counter = add_view(graph, positions, shape, {{position / per_call}});
  const NodeId word = add_view(graph, positions, shape, {{position % per_call}});
  const ElementwiseOp& op = op_named(fmt::format("{}_{}", distribution, typeInfo(dtype).cuda_name));
  return graph.add(elementwise_node(op, dtype, shape, {seed, offset, counter, word}));
}

}  // namespace nvfuser
