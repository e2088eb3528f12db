#include "plan/workload.h"

#include <algorithm>

namespace nvfuser {
namespace {

/// How one access moves through memory along each axis of the segment; 0 where it stays.
struct Walk {
  Shape strides;
  int64_t bytes;
  size_t fastest;
};

std::optional<Walk> walk_of(const Segment& segment, const Index& offset, DataType dtype) {
  Walk walk{.bytes = dataTypeSize(dtype), .fastest = segment.axes.size()};
  const int64_t origin = offset.evaluate([](const Atom&) { return 0; });
  for (size_t axis = 0; axis < segment.axes.size(); ++axis) {
    const std::string name = coordinate_name(axis, Segment::kAxisPrefix);
    const int64_t stride = std::abs(offset.evaluate([&](const Atom& symbol) { return symbol.name == name; }) - origin);
    walk.strides.push_back(stride);
    if (stride == 0) continue;
    walk.bytes *= segment.axes[axis].extent;
    if (walk.fastest == segment.axes.size() || stride < walk.strides[walk.fastest]) walk.fastest = axis;
  }
  return walk.fastest < segment.axes.size() ? std::optional(walk) : std::nullopt;
}

/// The segment's axes, outermost first, as the accesses that move the most bytes order them.
std::vector<size_t> memory_order(const Segment& segment, const Dataflow& flow) {
  std::vector<Walk> walks;
  const auto note = [&](const Index& offset, DataType dtype) {
    if (const auto walk = walk_of(segment, offset, dtype)) walks.push_back(*walk);
  };
  // Writes win ties: a scattered write wastes more than a scattered read.
  for (const Write& write : flow.writes) note(write.offset, flow[write.value].dtype);
  for (const Flow& value : flow.values) {
    if (value.kind == FlowKind::Load) note(value.index, value.dtype);
  }
  std::vector<size_t> order(segment.axes.size());
  std::iota(order.begin(), order.end(), 0);
  if (walks.empty()) return order;

  Shape votes(order.size());
  for (const Walk& walk : walks) votes[walk.fastest] += walk.bytes;
  const Walk& leader = *std::ranges::max_element(
      walks, {}, [&](const Walk& walk) { return std::pair(votes[walk.fastest], walk.bytes); });
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t axis) { return std::pair(leader.strides[axis] == 0, leader.strides[axis]); });
  return order;
}

/// A scan's columns must count up along its axis, into however many parts a reshape has split that.
void order_as_scanned(const Graph& graph, const Segment& segment, std::vector<size_t>& reduced_axes) {
  for (const auto& [node, coordinates] : segment.anchors) {
    if (graph[node].kind != NodeKind::Scan) continue;
    const Index& along = coordinates[graph[node].axes[0]];
    std::ranges::sort(reduced_axes, std::greater(),
                      [&](size_t axis) { return along.scale_of(coordinate_name(axis, Segment::kAxisPrefix)); });
  }
}

std::vector<Variation> variations_of(const Dataflow& flow) {
  std::vector<Variation> variations;
  for (const Flow& value : flow.values) {
    const auto mentions = [&](const char* name) { return value.index.mentions(name) || value.when.mentions(name); };
    Variation own{mentions(Workload::kRow), mentions(Workload::kColumn)};
    for (const auto* sources : {&value.operands, &value.gathered}) {
      for (const ValueId source : *sources) {
        own.by_row |= variations[source].by_row;
        own.by_column |= variations[source].by_column;
        own.phase = std::max(own.phase, variations[source].phase);
      }
    }
    if (value.kind == FlowKind::Scan) own.by_row = own.by_column = true;
    variations.push_back(value.kind == FlowKind::Reduce ? Variation{true, false, own.phase + 1} : own);
  }
  return variations;
}

}  // namespace

Workload flatten(const Graph& graph, const Partition& partition, const Segment& segment) {
  Workload work{.flow = evaluate(graph, segment.anchors, partition.is_anchor)};
  std::erase_if(work.flow.writes, [&](const Write& write) { return !partition.is_stored[write.node]; });
  const std::vector<size_t> order = memory_order(segment, work.flow);
  work.columns_are_inner = !order.empty() && segment.axes[order.back()].is_reduced;

  Substitution flat;
  for (const bool is_reduced : {false, true}) {
    std::vector<size_t> axes = order;
    std::erase_if(axes, [&](size_t axis) { return segment.axes[axis].is_reduced != is_reduced; });
    if (is_reduced) order_as_scanned(graph, segment, axes);
    Shape extents;
    for (const size_t axis : axes) extents.push_back(segment.axes[axis].extent);
    (is_reduced ? work.columns : work.rows) = product(extents);
    const Index position = Index::counter(is_reduced ? Workload::kColumn : Workload::kRow, product(extents));
    for (size_t i = 0; Index& coordinate : unflatten(position, extents)) {
      flat.emplace_back(coordinate_name(axes[i++], Segment::kAxisPrefix), std::move(coordinate));
    }
  }
  for (Flow& value : work.flow.values) {
    value.index = value.index.substitute(flat);
    value.when = value.when.substitute(flat);
    value.coordinates.clear();
  }
  for (Write& write : work.flow.writes) write.offset = write.offset.substitute(flat);
  work.variations = variations_of(work.flow);
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (work.flow[id].kind == FlowKind::Scan) work.scan = id;
  }
  return work;
}

std::vector<std::vector<ValueId>> Workload::passes() const {
  std::vector<std::vector<ValueId>> targets;
  const auto add = [&](ValueId value) {
    const size_t phase = variations[value].phase;
    targets.resize(std::max(targets.size(), phase + 1));
    targets[phase].push_back(value);
  };
  for (const Flow& value : flow.values) {
    if (value.kind == FlowKind::Reduce || value.kind == FlowKind::Scan) add(value.operands[0]);
  }
  for (const Write& write : flow.writes) {
    if (write.offset.mentions(kColumn)) add(write.value);
  }
  return targets;
}

std::vector<ValueId> Workload::cone(std::span<const ValueId> targets, const std::function<bool(ValueId)>& stops) const {
  std::vector<bool> is_needed(flow.size());
  for (const ValueId target : targets) is_needed[target] = true;
  std::vector<ValueId> needed;
  for (ValueId id = flow.size(); id-- > 0;) {
    if (!is_needed[id]) continue;
    needed.push_back(id);
    if (stops(id)) continue;
    for (const ValueId source : flow[id].operands) is_needed[source] = true;
    for (const ValueId source : flow[id].gathered) is_needed[source] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

std::vector<ValueId> Workload::element_loads(std::span<const ValueId> pass) const {
  const auto is_per_row = [&](ValueId id) { return !variations[id].by_column; };
  std::vector<ValueId> loads = cone(pass, is_per_row);
  std::erase_if(loads, [&](ValueId id) { return is_per_row(id) || flow[id].kind != FlowKind::Load; });
  return loads;
}

}  // namespace nvfuser
