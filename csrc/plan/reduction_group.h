#pragma once

#include "plan/choices.h"
#include "target/target.h"

namespace nvfuser {

/// The threads that share a reduction: `size` of them, `stride` apart, in each of `blocks_per_row` blocks along the
/// grid's y. Stride and size are powers of two. The methods size the buffers through which they exchange results.
struct ReductionGroup {
  int64_t stride = 1;
  int64_t size = 1;
  int64_t block_threads = 1;
  /// Each thread has this many accumulators for each reduction.
  int64_t accumulators = 1;
  Split split = Split::Block;
  int64_t blocks_per_row = 1;
  /// It exchanges in a loop, whose iterations use two halves of each buffer in turn.
  bool is_in_loop = false;
  /// It becomes a smaller group for each accumulator before it combines them. See device/regroup.cuh.
  bool regroups = false;
  /// If it is not 0, the kernel takes `size` as an argument, and its blocks may have up to this many threads.
  int64_t most_threads = 0;

  int64_t warps() const { return ceil_div(stride * size, std::max(stride, kWarp)); }
  /// How many results the groups of one block have between them.
  int64_t results() const { return accumulators * block_threads / size; }
  bool can_regroup() const {
    return accumulators > 2 && accumulators <= size && accumulators == floor_pow2(accumulators);
  }
  bool gains_by_regrouping() const;
  /// The group that combines the results: this one, or the one that it regroups into.
  ReductionGroup combining() const;

  /// The elements that a block's warps exchange, and those that regrouping takes.
  int64_t block_exchange_elements() const {
    return most_threads ? accumulators * most_threads / kWarp : warps() * (is_in_loop ? 2 : 1) * results();
  }
  int64_t regrouping_elements() const { return (size / std::min(accumulators, size / warps()) + 1) * results(); }
  /// The 32-bit words of distributed shared memory that a cluster takes, with its two mbarriers.
  int64_t cluster_exchange_words(int64_t element_bytes) const {
    return 4 + (is_in_loop ? 2 : 1) * ceil_div(element_bytes, 4) * blocks_per_row * results();
  }
  /// All the shared memory that it takes for one reduction whose accumulators have this size.
  int64_t shared_bytes(int64_t element_bytes) const;
};

/// Each buffer in shared memory starts on a whole vector.
inline int64_t buffer_bytes(int64_t elements, int64_t element_bytes) { return round_up(elements * element_bytes, 16); }

}  // namespace nvfuser
