#pragma once

#include "partition/partition.h"

namespace nvfuser {

/// Whether a segment's kernel may read this tensor before it waits for the kernel ahead of it. That needs an input
/// which the fusion never writes, and an earlier kernel of the same fusion: that one admits others only after its own
/// wait, by when all work from before the fusion has ended.
bool is_settled(const Graph& graph, const Partition& parts, const Segment& segment, NodeId tensor);

}  // namespace nvfuser
