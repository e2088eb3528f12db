#pragma once

// How many bytes a kernel or a library call moves. Planning does not read these; explanations and profiles do.

#include "plan/plan.h"

namespace nvfuser {

struct Transfer {
  NodeId node;
  int64_t bytes;
  bool is_write;
};

/// For each node, the most bytes of it that the whole graph can touch: less than all where it is only sliced or
/// gathered from, or where its strides repeat elements.
std::vector<int64_t> reachable_bytes(const Graph& graph, const std::vector<bool>& is_stored);

/// There is one for each tensor that is read, and for each that is written, counting an element once however often it
/// is touched. Indices that come from data are taken to be distinct, and so are overlapping slices.
std::vector<Transfer> transfers_of(const Graph& graph, const Segment& segment, const std::vector<bool>& is_stored,
                                   std::span<const int64_t> reachable);

/// What the later passes over streamed rows read once more.
int64_t bytes_read_again(const Plan& plan);

}  // namespace nvfuser
