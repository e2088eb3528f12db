#pragma once

#include "partition/segment.h"

namespace nvfuser {

struct Partition {
  /// They are in an order in which they can run.
  std::vector<Segment> segments;
  std::vector<bool> is_anchor;
  /// Outputs, and the anchors that another segment reads.
  std::vector<bool> is_stored;
};

/// Marks the nodes that `partition` starts from.
std::vector<bool> choose_anchors(const Graph& graph);

/// Starts from a kernel for each reduction, output and costly shared value, which is always legal, and
/// merges them greedily by the bytes that a merge saves. Cheap values are recomputed by each user.
Partition partition(const Graph& graph);

}  // namespace nvfuser
