#pragma once

// Some kernels hold reductions inside one another, which no merging of segments would give. Their forms claim that work
// before the rest is partitioned.

#include <map>
#include <set>

#include "partition/segment.h"

namespace nvfuser {

struct Claims {
  /// A claim marks its anchors here, and clears every node that it computes on the way. No other kernel needs those.
  std::vector<bool> is_anchor;
  /// The key is the segment's first anchor.
  std::map<NodeId, Segment> segments;
  /// Later claims must leave these alone: the anchors, and the nodes that exist only within their kernels.
  std::set<NodeId> taken;
};

}  // namespace nvfuser
