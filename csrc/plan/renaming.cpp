#include "plan/renaming.h"

namespace nvfuser {

void rename(std::vector<ValueId>& ids, std::span<const ValueId> renamed) {
  for (ValueId& id : ids) id = renamed[id];
}

void rename_uses(Workload& work, std::span<const ValueId> renamed) {
  for (Write& write : work.flow.writes) {
    write.value = renamed[write.value];
    if (write.address >= 0) write.address = renamed[write.address];
  }
  if (work.scan) work.scan = renamed[*work.scan];
  rename(work.transposed, renamed);
  std::erase(work.transposed, -1);
}

void remove_dead_values(Workload& work) {
  std::vector<ValueId> targets;
  for (const Write& write : work.flow.writes) targets.insert(targets.end(), {write.value, write.address});
  std::erase(targets, -1);
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (work.flow[id].combines()) targets.push_back(id);
  }
  const std::vector<ValueId> live = work.backward_slice(targets, [](ValueId) { return false; });
  std::vector<Flow> values = std::exchange(work.flow.values, {});
  std::map<ValueId, PieceTable> tables = std::exchange(work.tables, {});
  std::vector<ValueId> renamed(values.size(), -1);
  for (const ValueId id : live) {
    renamed[id] = work.flow.size();
    Flow& value = work.flow.values.emplace_back(std::move(values[id]));
    rename(value.operands, renamed);
    rename(value.gathered, renamed);
    if (const auto found = tables.find(id); found != tables.end()) work.tables.emplace(renamed[id], found->second);
  }
  rename_uses(work, renamed);
}

}  // namespace nvfuser
