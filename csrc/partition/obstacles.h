#pragma once

#include "partition/segment.h"

namespace nvfuser {

/// Says why the step at `position` is not one kernel with its nearest earlier neighbour: the latest that it shares a
/// tensor with, or else the one before it. They are in running order, and called by their positions.
std::string why_apart(const Graph& graph, std::span<const std::vector<Segment>> steps, size_t position);

}  // namespace nvfuser
