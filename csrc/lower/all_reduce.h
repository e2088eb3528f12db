#pragma once

#include "kernel/builder.h"

namespace nvfuser::kir {

/// The threads that share a reduction: `size` of them, `stride` apart, in each of `parts` blocks along the
/// grid's y. Stride and size are powers of two.
struct ReductionGroup {
  int64_t stride;
  int64_t size;
  int64_t block_threads;
  /// Block, Cluster or Grid.
  Space scope = Space::Block;
  int64_t blocks_per_row = 1;
  /// Blocks in the whole grid.
  int64_t blocks = 1;
  /// In a loop, which trip this is.
  Index round;
};

/// A local buffer of partial results.
struct Accumulator {
  BufferId buffer;
  /// An expression in {0} and {1}.
  std::string combiner;
  Value identity;
};

/// Declares one, holding the combiner's identity.
Accumulator declare_accumulator(Builder& builder, const ElementwiseOp& combiner, DataType dtype, int64_t elements);
/// The same for a record of the device library, which has the members `empty` and `merged`.
Accumulator declare_record(Builder& builder, const std::string& type, int64_t fields, DataType dtype, int64_t elements);
void accumulate(Builder& builder, const Accumulator& accumulator, const Index& slot, Value value);

/// Leaves the team's totals with every member, combined in a fixed order. Every thread must reach it. The team is
/// within one block or cluster.
void all_reduce(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators);

/// The same for a team that reaches over the grid. The launch in which `is_own_launch` holds runs `accumulate`, leaves
/// each block's totals in memory and ends. Later launches run `meanwhile`, and then combine those.
void reduce_across_launches(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                            const Condition& is_own_launch, const std::function<void()>& accumulate,
                            const std::function<void()>& meanwhile);

/// Scans a tile in place. `values` holds, for each step, `lanes` neighbouring columns of each row that `carried`
/// has a total for; those totals start the scan, and take in the tile. The team is within one block.
void scan_tile(Builder& builder, const ReductionGroup& group, BufferId values, int64_t lanes,
               const Accumulator& carried);

}  // namespace nvfuser::kir
