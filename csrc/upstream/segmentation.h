#pragma once

// The planner's partition, told in the fusion's own nodes.

#include <functional>

#include "compiler/options.h"
#include "graph/arguments.h"
#include "ir/segmented_fusion.h"

namespace nvfuser {

/// Returns a group for each kernel or library call. One that stores no tensor which `may_cut_at` allows joins its
/// reader.
std::vector<SegmentedGroup> segment_groups(const Fusion& fusion, std::span<const Argument> arguments,
                                           const Options& options,
                                           const std::function<bool(const TensorView&)>& may_cut_at);

}  // namespace nvfuser
