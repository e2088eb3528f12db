#include "plan/workload.h"

#include <algorithm>

namespace nvfuser {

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

bool Workload::is_paired(ValueId reduction) const {
  return std::ranges::any_of(
      pairs, [&](const OnlinePair& pair) { return pair.first == reduction || pair.second == reduction; });
}

std::vector<std::vector<ValueId>> Workload::passes() const {
  std::vector<std::vector<ValueId>> targets;
  const auto add = [&](ValueId value) {
    const size_t phase = variations[value].phase;
    targets.resize(std::max(targets.size(), phase + 1));
    targets[phase].push_back(value);
  };
  for (const Flow& value : flow.values) {
    if (value.kind >= FlowKind::Reduce) add(value.operands[0]);
  }
  for (const Write& write : flow.writes) {
    if (is_per_element(write)) add(write.value);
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
