#pragma once

// For the passes that write a workload's values anew. `renamed` has the new number of each old value.

#include "plan/workload.h"

namespace nvfuser {

void rename(std::vector<ValueId>& ids, std::span<const ValueId> renamed);
/// Renames all but the operands of values. A new name of -1 drops a load.
void rename_uses(Workload& work, std::span<const ValueId> renamed);
void remove_dead_values(Workload& work);

}  // namespace nvfuser
