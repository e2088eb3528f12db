#pragma once

#include <map>
#include <set>

#include "kernel/loop_ir.h"

namespace nvfuser::kir {

/// For the accesses that have conflicts, the most words of one bank that a warp asks for at once.
struct ConflictWays {
  std::set<int64_t> reads;
  std::set<int64_t> writes;
};

/// Works out the addresses of each warp of the first block on the first iterations of each loop, for the shared memory
/// that holds a node. An index that is read from a tensor counts as 0.
std::map<NodeId, ConflictWays> find_bank_conflicts(const Kernel& kernel);

}  // namespace nvfuser::kir
