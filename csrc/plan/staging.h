#pragma once

// Copying the tiles of a streamed row into shared memory, ahead of their use.

#include "plan/choices.h"
#include "plan/workload.h"
#include "target/target.h"

namespace nvfuser {

/// The loads that every pass makes anew, and whose vectors can be copied asynchronously.
std::vector<ValueId> stageable_loads(const Graph& graph, const Workload& work, const Choices& choices);

/// The loads that are worth a prefetch. L1 does not merge prefetches, so many threads that ask for one line queue at
/// L2, and a tensor that repeats is left out.
std::vector<ValueId> prefetchable_loads(const Graph& graph, const Workload& work);
int64_t staged_tile_bytes(const Workload& work, const Choices& choices, std::span<const ValueId> loads);

/// Sets `stages` and `persistent_tiles`, to spend the shared memory that is left beyond `used_bytes`.
void choose_stages(Choices& choices, const Graph& graph, const Workload& work, const Target& target,
                   int64_t used_bytes);

}  // namespace nvfuser
