#include "plan/workload.h"

#include <algorithm>

namespace nvfuser {

std::vector<Variation> variations_of(const Dataflow& flow) {
  std::vector<Variation> variations;
  for (const Flow& value : flow.values) {
    const auto mentions = [&](Symbol name) { return value.mentions(name); };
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

int64_t elements_sharing(const Index& offset, Symbol element, int64_t width) {
  if (offset.scale_of(element) != 0) return 1;
  int64_t count = width;
  for (; count > 1; count /= 2) {
    const Index position = Index::counter(element, width / count) * count + Index::counter("neighbour", count);
    if (!offset.substitute({{element, position}}).mentions("neighbour")) break;
  }
  return count;
}

Family Workload::family() const {
  if (columns == 1) return Family::Pointwise;
  if (is_pointwise && !transposed.empty()) return Family::Transpose;
  if (is_pointwise) return columns_are_inner ? Family::PointwiseRows : Family::PointwiseColumns;
  if (row_blocks) return Family::InnerOuterReduction;
  return columns_are_inner ? Family::InnerReduction : Family::OuterReduction;
}

bool Workload::is_per_element(const Write& write) const {
  // A scatter's offset names its index by a symbol, which hides how that varies.
  if (write.address >= 0 && variations[write.address].by_column) return true;
  return (write.offset.mentions(kColumn) || variations[write.value].by_column) &&
         flow[write.value].kind != FlowKind::Partial;
}

size_t Workload::phase_of(const Write& write) const {
  return std::max(variations[write.value].phase, variations[write.address >= 0 ? write.address : write.value].phase);
}

bool Workload::writes_elements() const {
  return std::ranges::any_of(flow.writes, [&](const Write& write) { return is_per_element(write); });
}

bool Workload::is_online(ValueId reduction) const {
  const auto in_softmax = [&](const OnlineSoftmax& softmax) {
    return softmax.maximum == reduction || softmax.sum == reduction;
  };
  const auto in_moments = [&](const Moments& each) { return each.mean == reduction || each.squares == reduction; };
  return std::ranges::any_of(softmaxes, in_softmax) || std::ranges::any_of(moments, in_moments);
}

std::vector<std::vector<ValueId>> Workload::passes() const {
  std::vector<std::vector<ValueId>> targets;
  const auto add = [&](ValueId value, size_t phase) {
    targets.resize(std::max(targets.size(), phase + 1));
    targets[phase].push_back(value);
  };
  for (const Flow& value : flow.values) {
    if (value.combines()) add(value.operands[0], variations[value.operands[0]].phase);
  }
  for (const Write& write : flow.writes) {
    if (!is_per_element(write)) continue;
    // A pass's first target tells its phase.
    if (phase_of(write) > static_cast<size_t>(variations[write.value].phase)) add(write.address, phase_of(write));
    add(write.value, phase_of(write));
  }
  return targets;
}

std::vector<ValueId> Workload::backward_slice(std::span<const ValueId> targets,
                                              const std::function<bool(ValueId)>& stops) const {
  std::vector<bool> is_needed(flow.size());
  for (const ValueId target : targets) is_needed[target] = true;
  std::vector<ValueId> needed;
  needed.reserve(std::min<size_t>(flow.size(), 64));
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
  const auto is_read_back = [&](ValueId id) {
    return read_back.contains(id) && variations[id].phase < variations[pass[0]].phase;
  };
  std::vector<ValueId> loads = backward_slice(pass, [&](ValueId id) { return is_per_row(id) || is_read_back(id); });
  for (ValueId& id : loads) id = is_read_back(id) ? read_back.at(id) : id;
  std::erase_if(loads, [&](ValueId id) { return is_per_row(id) || flow[id].kind != FlowKind::Load; });
  return loads;
}

void read_back_results(const Graph& graph, Workload& work) {
  const std::vector<std::vector<ValueId>> passes = work.passes();
  const auto bytes_read = [&] {
    int64_t bytes = 0;
    for (const std::vector<ValueId>& pass : passes) {
      for (const ValueId id : work.element_loads(pass))
        bytes += work.variations[id].by_row || work.rows == 1 ? dataTypeSize(work.flow[id].dtype) : 0;
    }
    return bytes;
  };
  for (const Write& write : work.flow.writes) {
    const Node& node = graph[write.node];
    const Variation own = work.variations[write.value];
    // An input is overwritten only in the last pass.
    if (!work.is_per_element(write) || node.argument >= 0 || write.address >= 0 || own.phase + 1 >= std::ssize(passes))
      continue;
    const int64_t before = bytes_read();
    if (!work.read_back.emplace(write.value, work.flow.size()).second) continue;
    work.flow.values.push_back(
        {.kind = FlowKind::Load, .dtype = node.dtype, .node = write.node, .index = write.offset});
    work.variations.push_back({write.offset.mentions(Workload::kRow), true});
    if (bytes_read() < before) continue;
    work.read_back.erase(write.value);
    work.flow.values.pop_back();
    work.variations.pop_back();
  }
}

}  // namespace nvfuser
