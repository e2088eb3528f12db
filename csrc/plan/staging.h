#pragma once

#include "plan/plan.h"

namespace nvfuser {

/// The shared memory that each block can have if this many are to fit on an SM.
int64_t shared_bytes_for_each(int64_t blocks_per_sm, const Target& target);

/// How a plan that streams its rows should spend the shared memory beyond the `used_bytes` of its kernel.
std::optional<Staging> plan_staging(const Graph& graph, const Workload& work, const Plan& plan, const Target& target,
                                    int64_t used_bytes);

}  // namespace nvfuser
