#pragma once

#include "partition/partition.h"

namespace nvfuser {

/// Positions among a partition's segments.
using Bundle = std::vector<size_t>;

/// Gathers segments that are alike and independent, so that they may share a launch: this is horizontal fusion. Every
/// segment is in one bundle, and the bundles are in an order in which they can run. It must follow every decision
/// about which value is written over which.
std::vector<Bundle> bundle_segments(const Graph& graph, const Partition& parts);

/// How many elements a segment's iteration space has.
int64_t elements_of(const Segment& segment);

}  // namespace nvfuser
