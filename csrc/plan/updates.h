#pragma once

#include "partition/partition.h"

namespace nvfuser {

/// Repartitions until every read sees the inputs as they were before the call. An in-place output is written
/// directly if its input is read only by earlier kernels, or by the thread that overwrites it. Otherwise
/// the graph gains a temporary, and a kernel at the very end that copies it.
Partition partition_around_updates(Graph& graph, Partition parts);

}  // namespace nvfuser
