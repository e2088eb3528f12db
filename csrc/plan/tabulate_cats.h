#pragma once

#include "plan/workload.h"

namespace nvfuser {

/// Where at least `least_pieces` neighbouring pieces of a cat are computed alike, does that work once, on loads that
/// find their piece in a table. It changes nothing if the tables would not fit among a kernel's arguments. Expects a
/// workload as `flatten` leaves it.
Workload tabulate_cats(const Graph& graph, Workload work, int64_t least_pieces);

}  // namespace nvfuser
