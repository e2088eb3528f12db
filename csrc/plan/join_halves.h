#pragma once

#include "plan/workload.h"

namespace nvfuser {

/// Where the two pieces of a cat are one computed tensor at two places, as in a rotation after a norm, computes that
/// tensor once, at the place that each element needs. Expects a workload as `flatten` leaves it.
Workload join_halves(const Graph& graph, Workload work);

}  // namespace nvfuser
