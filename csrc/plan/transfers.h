#pragma once

// How many bytes a kernel or a library call moves. Planning does not read these; explanations and profiles do.

#include "plan/plan.h"

namespace nvfuser {

struct Transfer {
  NodeId node;
  int64_t bytes;
  bool is_write;
};

/// The bytes of a tensor, counting those that it repeats by a stride of 0 once.
int64_t distinct_bytes(const Node& node);

/// One for each tensor that is read, and for each that is written, counting an element once however often it is
/// touched. Indices that come from data are taken to be distinct.
std::vector<Transfer> transfers_of(const Graph& graph, const Segment& segment, const std::vector<bool>& is_stored);

/// What the later passes over streamed rows read once more.
int64_t bytes_read_again(const Workload& work, const Plan& plan);

}  // namespace nvfuser
