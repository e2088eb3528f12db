#include "graph/tiled_scales.h"

#include <limits>

#include "graph/composites.h"
#include "graph/views.h"
#include "ops/scale_tiles.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// A tile has a line for each of a warp's lanes, which holds the rows that are 32 apart.
Index row_start(const Index& row, int64_t pitch) {
  return row / kScaleTileRows * Number::dynamic(kScaleTileRows * pitch) + row % 32 * 16 + digit(row, 32, 4) * 4;
}

Index from_row_start(const Index& column) {
  return column / kScaleTileColumns * (kScaleTileRows * kScaleTileColumns) + column % kScaleTileColumns;
}

NodeId add_placed(Graph& graph, std::vector<NodeId> operands, attributes::Scatter how, const Shape& stored,
                  const Shape& seen) {
  require_countable("tile_scales", stored);
  const DataType dtype = graph[operands[0]].dtype;
  const NodeId storage = graph.add({NodeKind::Placed, dtype, {product(stored)}, std::move(operands), std::move(how)});
  return add_view(graph, storage, seen, {{offset_of(coordinates_of(seen), row_major_strides(stored))}});
}

/// For each row, the last group that starts at or before it, by binary search.
NodeId add_groups(Graph& graph, NodeId rows, NodeId first_rows) {
  const Shape shape = graph[rows].shape;
  const int64_t last = graph[first_rows].shape[0] - 1;
  const auto number = [&](int64_t value, bool is_dynamic) {
    return graph.add(constant_node(DataType::Int32, {}, value, is_dynamic));
  };
  const auto apply = [&](std::string_view op, std::vector<NodeId> operands) {
    return graph.add(elementwise_node(op_named(op), DataType::Int32, shape, std::move(operands)));
  };
  NodeId group = add_expand(graph, "tile_scales", number(0, false), shape);
  for (int64_t step = last > 0 ? floor_pow2(last) : 0; step > 0; step /= 2) {
    const NodeId next = apply("minimum", {apply("add", {group, number(step, false)}), number(last, true)});
    group = apply("search_step", {add_gather(graph, "tile_scales", first_rows, 0, next), rows, next, group});
  }
  return group;
}

}  // namespace

NodeId add_tiled_scales(Graph& graph, NodeId scales) {
  const Shape shape = graph[scales].shape;
  const Shape stored = {round_up(shape[0], kScaleTileRows), round_up(shape[1], kScaleTileColumns)};
  if (product(shape) == 0) return graph.add(constant_node(graph[scales].dtype, stored));
  const std::vector<Index> at = coordinates_of(shape);
  return add_placed(graph, {scales}, {{row_start(at[0], stored[1]) + from_row_start(at[1])}}, stored, stored);
}

NodeId add_tiled_scales(Graph& graph, NodeId scales, NodeId first_rows, NodeId first_padded_rows) {
  const Shape shape = graph[scales].shape;
  const int64_t groups = graph[first_rows].shape[0];
  NVF_REQUIRE(groups == graph[first_padded_rows].shape[0] && (groups > 0 || shape[0] == 0),
              "input_offsets and output_offsets must each hold a row for every group, of which there is at least one, "
              "but they hold {} and {}",
              groups, graph[first_padded_rows].shape[0]);
  if (product(shape) == 0) return graph.add(constant_node(graph[scales].dtype, shape));
  const Shape stored = {shape[0] + (kScaleTileRows - 1) * groups, round_up(shape[1], kScaleTileColumns)};
  NVF_REQUIRE(stored[0] <= std::numeric_limits<int32_t>::max(),
              "{} rows of scales in {} groups are too many for offsets of Int32", shape[0], groups);

  const NodeId rows = graph.add({.kind = NodeKind::Position, .dtype = DataType::Int32, .shape = {shape[0]}});
  const NodeId group = add_groups(graph, rows, first_rows);
  const std::vector operands = {rows, add_gather(graph, "tile_scales", first_rows, 0, group),
                                add_gather(graph, "tile_scales", first_padded_rows, 0, group),
                                graph.add(constant_node(DataType::Int, {}, stored[1], true))};
  const NodeId starts = graph.add(elementwise_node(op_named("tiled_row_start"), DataType::Int, {shape[0]}, operands));
  const std::vector<Index> at = coordinates_of(shape);
  const Index within_row = from_row_start(at[1]);
  // Offsets that would put a row's last scale beyond the storage fail the check of the index.
  const int64_t extent = product(stored) - from_row_start(shape[1] - 1).constant().value;
  const Index start = Index::symbol(Symbol::coordinate(0), {0, extent - 1});
  return add_placed(graph, {scales, add_view(graph, starts, shape, {{at[0]}})}, {{start + within_row}, 0, extent},
                    stored, shape);
}

}  // namespace nvfuser
