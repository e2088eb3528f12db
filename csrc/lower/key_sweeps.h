#pragma once

// The online softmax of a warp over its keys, in which no warp waits for another.

#include "lower/attention_tile.h"

namespace nvfuser::kir {

/// Local buffers. For each of a thread's queries, the largest score so far, the sum of the exponentials about that, and
/// its share of the weighted sums.
struct AttentionTotals {
  BufferId peaks;
  BufferId sums;
  BufferId values;
};

/// A few lanes share each key, and have totals of their own for all the block's queries.
AttentionTotals sweep_keys_by_lanes(Builder& builder, const AttentionPlan& plan, AttentionTile& tile);
/// The warp has one set of totals, laid out as `add_weighted_values` in device/attention.cuh says.
AttentionTotals sweep_keys_on_tensor_cores(Builder& builder, const AttentionPlan& plan, AttentionTile& tile);

}  // namespace nvfuser::kir
