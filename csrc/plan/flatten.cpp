#include <algorithm>
#include <ranges>

#include "plan/workload.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// How one access moves through memory along each axis of the segment; 0 where it stays.
struct Walk {
  /// It is -1 for a write.
  ValueId load;
  Shape strides;
  int64_t bytes;
  size_t fastest;
};

std::vector<Walk> walks_of(const Segment& segment, const Dataflow& flow) {
  std::vector<Walk> walks;
  const auto note = [&](ValueId load, const Index& offset, DataType dtype) {
    Walk walk{.load = load, .bytes = dataTypeSize(dtype), .fastest = segment.axes.size()};
    const int64_t origin = offset.evaluate([](const Atom&) { return 0; });
    for (size_t axis = 0; axis < segment.axes.size(); ++axis) {
      const Symbol name = Symbol::coordinate(axis, Segment::kAxisPrefix);
      const int64_t stride = std::abs(offset.evaluate([&](const Atom& atom) { return atom.symbol == name; }) - origin);
      walk.strides.push_back(stride);
      if (stride == 0) continue;
      walk.bytes *= segment.axes[axis].extent;
      if (walk.fastest == segment.axes.size() || stride < walk.strides[walk.fastest]) walk.fastest = axis;
    }
    if (walk.fastest < segment.axes.size()) walks.push_back(std::move(walk));
  };
  for (const Write& write : flow.writes) note(-1, write.offset, flow[write.value].dtype);
  for (ValueId id = 0; id < flow.size(); ++id) {
    if (flow[id].kind == FlowKind::Load) note(id, flow[id].index, flow[id].dtype);
  }
  return walks;
}

/// The largest of the walks along the axis that most bytes run along. Writes come first, so they win ties: scattered
/// stores cost several times what scattered loads do. Small operands come from the cache, and break no tie.
const Walk& most_common(std::span<const Walk> walks) {
  Shape votes(walks[0].strides.size());
  const int64_t largest = std::ranges::max(walks, {}, &Walk::bytes).bytes;
  for (const Walk& walk : walks) votes[walk.fastest] += fitted::kSmallShare * walk.bytes > largest ? walk.bytes : 0;
  return *std::ranges::max_element(walks, {},
                                   [&](const Walk& walk) { return std::pair(votes[walk.fastest], walk.bytes); });
}

void sort_outermost_first(std::vector<size_t>& axes, const Walk& walk) {
  std::ranges::stable_sort(axes, std::greater(),
                           [&](size_t axis) { return std::pair(walk.strides[axis] == 0, walk.strides[axis]); });
}

Shape extents_of(const Segment& segment, std::span<const size_t> axes) {
  Shape extents;
  for (const size_t axis : axes) extents.push_back(segment.axes[axis].extent);
  return extents;
}

/// The segment's axes, each list outermost first.
struct Sides {
  std::vector<size_t> rows;
  std::vector<size_t> columns;
};

/// For a segment with no reduction: makes columns of the axes that its writes run along, if large loads run along
/// another.
void split_for_transpose(const Segment& segment, std::span<const Walk> walks, Sides& sides, Workload& work) {
  const Walk& write = walks[0];
  std::vector<Walk> across;
  std::ranges::copy_if(walks, std::back_inserter(across), [&](const Walk& walk) {
    return walk.load >= 0 && walk.fastest != write.fastest &&
           walk.strides[write.fastest] >= fitted::kShortestTransposed && 8 * walk.bytes >= write.bytes;
  });
  const auto is_gather = [](const Flow& value) { return value.kind == FlowKind::CheckedIndex; };
  if (across.empty() || std::ranges::any_of(work.flow.values, is_gather)) return;
  const Walk& other = most_common(across);
  std::vector<size_t> order = sides.rows;
  sort_outermost_first(order, write);
  const auto cut = std::ranges::find(order, other.fastest) + 1;
  Sides split{{order.begin(), cut}, {cut, order.end()}};
  const int64_t columns = product(extents_of(segment, split.columns));
  if (std::min(columns, product(extents_of(segment, split.rows))) < fitted::kShortestTransposed) return;
  sort_outermost_first(split.rows, other);
  sides = split;
  work.columns_are_inner = true;
  for (const Walk& walk : across) {
    if (walk.fastest == other.fastest && work.transposed.size() < fitted::kMostTransposed)
      work.transposed.push_back(walk.load);
  }
}

/// A vector's elements share a draw of random numbers only if vectors are counted from the first element.
bool needs_flat_order(const Graph& graph, const Workload& work) {
  return std::ranges::any_of(work.flow.values, [&](const Flow& value) {
    return value.kind == FlowKind::CheckedIndex || graph[value.node].has(Trait::Random);
  });
}

/// For a segment with no reduction: makes columns of the innermost axis, if vectors would straddle its ends and some
/// access breaks off there. Every element would otherwise have to find its own row.
void split_at_ragged_ends(const Graph& graph, const Segment& segment, std::span<const Walk> walks, Sides& sides,
                          Workload& work) {
  if (sides.rows.size() < 2) return;
  const size_t inner = sides.rows.back();
  const size_t outer = sides.rows[sides.rows.size() - 2];
  const int64_t extent = segment.axes[inner].extent;
  const int64_t row_bytes = extent * dataTypeSize(graph[work.flow.writes[0].node].dtype);
  const auto breaks_off = [&](const Walk& walk) { return walk.strides[outer] != extent * walk.strides[inner]; };
  if (extent < fitted::kShortestRagged || row_bytes % Node::kVectorBytes == 0 || walks[0].strides[inner] != 1) return;
  if (std::ranges::none_of(walks, breaks_off) || needs_flat_order(graph, work)) return;
  sides.rows.pop_back();
  sides.columns = {inner};
  work.columns_are_inner = true;
}

/// For a segment with no reduction: makes columns of the axes along which its small operands repeat, if there are many
/// and they differ between elements, as a channel's statistics do. A thread then works on them once for many vectors.
void split_where_operands_repeat(const Segment& segment, std::span<const Walk> walks, Sides& sides) {
  const Walk& write = walks[0];
  std::vector<Walk> small;
  std::ranges::copy_if(walks, std::back_inserter(small),
                       [&](const Walk& walk) { return fitted::kSmallShare * walk.bytes <= write.bytes; });
  Sides split;
  int64_t run = 1;
  int64_t by_element = 0;
  for (const size_t axis : sides.rows | std::views::reverse) {
    const auto varying = std::ranges::count_if(small, [&](const Walk& walk) { return walk.strides[axis] != 0; });
    const bool is_straddled = split.columns.empty() && run * segment.axes[axis].extent % kWholeVectors != 0;
    std::vector<size_t>& side = varying || is_straddled ? split.rows : split.columns;
    side.insert(side.begin(), axis);
    if (!split.columns.empty()) continue;
    by_element = std::max(by_element, varying);
    run *= segment.axes[axis].extent;
  }
  if (by_element >= fitted::kManyRepeated && run % kWholeVectors == 0 && run >= fitted::kShortestRepeated &&
      product(extents_of(segment, split.columns)) >= fitted::kShortestRepeated && write.fastest == split.rows.back())
    sides = std::move(split);
}

/// The sizes of the first result, outermost in memory first.
Shape written_sizes(const Graph& graph, const Workload& work) {
  const Node& result = graph[work.flow.writes[0].node];
  std::vector<size_t> order(result.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t axis) { return result.strides[axis]; });
  Shape sizes;
  for (const size_t axis : order) sizes.push_back(result.shape[axis]);
  return sizes;
}

void split_after_axes(const Graph& graph, const Segment& segment, std::span<const Walk> walks, const char* name,
                      int64_t row_axes, Sides& sides, Workload& work) {
  if (row_axes == 0) return;
  const Shape sizes = written_sizes(graph, work);
  NVF_REQUIRE(0 < row_axes && row_axes < std::ssize(sizes), "{}: expected 0 to {} for a result of rank {}, but got {}",
              name, std::max<int64_t>(std::ssize(sizes) - 1, 0), sizes.size(), row_axes);
  NVF_REQUIRE(std::ranges::none_of(
                  work.flow.writes,
                  [&](const Write& write) { return graph[write.node].if_is<attributes::Scatter>() != nullptr; }),
              "{}: a scatter cannot have one", name);
  const int64_t columns = product(std::span(sizes).subspan(row_axes));
  if (columns == 1) return;
  sort_outermost_first(sides.rows, walks[0]);
  while (!sides.rows.empty() && product(extents_of(segment, sides.columns)) < columns) {
    sides.columns.insert(sides.columns.begin(), sides.rows.back());
    sides.rows.pop_back();
  }
  NVF_REQUIRE(product(extents_of(segment, sides.columns)) == columns,
              "{}: the kernel's results do not all have rows of {} elements", name, columns);
  work.columns_are_inner = true;
}

/// A scan's columns must count up along its axis, into however many parts a reshape has split that.
void order_as_scanned(const Graph& graph, const Segment& segment, std::vector<size_t>& reduced_axes) {
  for (const auto& [node, coordinates] : segment.anchors) {
    if (graph[node].kind != NodeKind::Scan) continue;
    const Index& along = coordinates[graph[node].reduction().axes[0]];
    std::ranges::sort(reduced_axes, std::greater(),
                      [&](size_t axis) { return along.scale_of(Symbol::coordinate(axis, Segment::kAxisPrefix)); });
  }
}

Sides choose_sides(const Graph& graph, const Segment& segment, const GraphChoices& choices,
                   const Constraints& constraints, Workload& work) {
  std::vector<size_t> order(segment.axes.size());
  std::iota(order.begin(), order.end(), 0);
  const std::vector<Walk> walks = walks_of(segment, work.flow);
  if (!walks.empty()) sort_outermost_first(order, most_common(walks));
  // The axes within a vector come last, whatever their place in memory.
  std::ranges::stable_sort(order, std::greater(), [&](size_t axis) {
    return std::pair(segment.axes[axis].vector_step == 0, segment.axes[axis].vector_step);
  });
  work.columns_are_inner = work.row_blocks || (!order.empty() && segment.axes[order.back()].is_reduced);
  Sides sides;
  for (const size_t axis : order) (segment.axes[axis].is_reduced ? sides.columns : sides.rows).push_back(axis);
  order_as_scanned(graph, segment, sides.columns);
  work.is_pointwise = sides.columns.empty();
  if (!work.is_pointwise) return sides;
  const auto* fixed = std::get_if<PointwiseConstraints>(&constraints.fixed);
  if (work.least_vector_width > 1) {
    NVF_REQUIRE(!fixed || fixed->row_axes.value.value_or(0) == 0,
                "{}: a kernel that quantises or packs cannot have one", fixed->row_axes.name);
    return sides;
  }
  const bool writes_in_order = !walks.empty() && walks[0].load < 0;
  if (writes_in_order) split_for_transpose(segment, walks, sides, work);
  if (!sides.columns.empty()) return sides;
  if (fixed && fixed->row_axes.value) {
    split_after_axes(graph, segment, walks, fixed->row_axes.name, *fixed->row_axes.value, sides, work);
  } else if (writes_in_order) {
    split_at_ragged_ends(graph, segment, walks, sides, work);
    if (sides.columns.empty() && choices.may_reorder && !needs_flat_order(graph, work))
      split_where_operands_repeat(segment, walks, sides);
  }
  return sides;
}

}  // namespace

Workload flatten(const Graph& graph, const Partition& partition, const Segment& segment, const GraphChoices& choices,
                 const Constraints& constraints) {
  Workload work{.least_vector_width = segment.least_vector_width(),
                .flow = evaluate(graph, segment.anchors, partition.is_anchor)};
  std::erase_if(work.flow.writes, [&](const Write& write) { return !partition.is_stored[write.node]; });
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (work.flow[id].kind == FlowKind::Scan) work.scan = id;
    if (work.flow[id].kind == FlowKind::Partial) work.row_blocks = graph[work.flow[id].node].shape[0];
  }
  const Sides sides = choose_sides(graph, segment, choices, constraints, work);
  Substitution flat;
  const auto flatten_side = [&](Symbol symbol, std::span<const size_t> axes) {
    const int64_t count = product(extents_of(segment, axes));
    const Index position = Index::counter(symbol, count);
    int64_t in_vector = 1;
    // These digits are not dynamic, so that a vector's elements find theirs at compile time.
    for (; !axes.empty() && segment.axes[axes.back()].vector_step; axes = axes.first(axes.size() - 1)) {
      const int64_t extent = segment.axes[axes.back()].extent;
      flat.emplace_back(Symbol::coordinate(axes.back(), Segment::kAxisPrefix), digit(position, in_vector, extent));
      in_vector *= extent;
    }
    for (size_t i = 0; Index& coordinate : unflatten(position / in_vector, extents_of(segment, axes))) {
      flat.emplace_back(Symbol::coordinate(axes[i++], Segment::kAxisPrefix), std::move(coordinate));
    }
    return count;
  };
  work.rows = flatten_side(Workload::kRow, sides.rows);
  work.columns = flatten_side(Workload::kColumn, sides.columns);
  for (Flow& value : work.flow.values) {
    value.index = value.index.substitute(flat);
    value.when = value.when.substitute(flat);
    value.coordinates.clear();
    // It is made where the vectors are, even if its operand only repeats along them.
    if (value.kind == FlowKind::VectorReduce)
      value.index = work.is_pointwise ? Index::counter(Workload::kRow, work.rows)
                                      : Index::counter(Workload::kColumn, work.columns);
  }
  for (Write& write : work.flow.writes) write.offset = write.offset.substitute(flat);
  work.variations = variations_of(work.flow);
  return work;
}

int64_t row_axes_of(const Graph& graph, const Workload& work) {
  if (work.columns == 1) return 0;
  const Shape sizes = written_sizes(graph, work);
  int64_t row_axes = std::ssize(sizes);
  for (int64_t columns = 1; columns < work.columns && row_axes > 0;) columns *= sizes[--row_axes];
  return row_axes;
}

}  // namespace nvfuser
