#pragma once

#include "partition/partition.h"

namespace nvfuser {

/// Repartitions until every read sees the inputs as they were before the call. An in-place output is written
/// directly if its input is read only by earlier kernels, or by the thread that overwrites it. Otherwise
/// the graph gains a temporary, and a kernel at the very end that copies it.
Partition partition_around_updates(Graph& graph, Partition parts);

/// Writes an output over each spare input of its size and type, where that is safe with no temporary.
void take_over_spare_inputs(Graph& graph, Partition& parts, std::span<const int> spare);

}  // namespace nvfuser
