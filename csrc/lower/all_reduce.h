#pragma once

#include "kernel/builder.h"
#include "plan/reduction_group.h"

namespace nvfuser::kir {

/// A local buffer of partial results.
struct Accumulator {
  BufferId buffer;
  /// An expression in {0} and {1}.
  std::string combiner;
  Value identity;
};

/// Declares one, holding the reduction's identity.
Accumulator declare_accumulator(Builder& builder, const ReductionOp& op, DataType dtype, int64_t elements);
/// Does the same for a record of the device library, which has the members `empty` and `merged`.
Accumulator declare_record(Builder& builder, const std::string& type, int64_t fields, DataType dtype, int64_t elements);
void accumulate(Builder& builder, const Accumulator& accumulator, const Index& slot, Value value);
/// The means in a buffer of `Average` records, each of which has taken in `count` elements.
BufferId means_of(Builder& builder, BufferId averages, Traced count);

/// Leaves the group's results with every member, combined in a fixed order. Every thread must reach it. The group is
/// within one block or cluster. In a loop, it must know the iteration.
void all_reduce(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                const Index& iteration = {});

/// Leaves them only with the first member in each block, which is less work. `member` is this thread's number in its
/// group, whose members are in different warps.
void reduce_to_leaders(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                       const Index& iteration, const Index& member);

/// A block's coordinates in a grid of `blocks` in all.
struct GridPlace {
  Index row_block;
  Index column_block;
  int64_t blocks;
};

/// As `all_reduce`, for a group that is split over the grid. The launch in which `is_own_launch` holds
/// runs `accumulate`, leaves each block's results in memory and ends. Later launches run `meanwhile`, and then combine
/// those.
void reduce_across_launches(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                            const GridPlace& place, const Condition& is_own_launch,
                            const std::function<void()>& accumulate, const std::function<void()>& meanwhile);

/// Scans a tile in place. `values` holds, for each unrolled iteration, `width` neighbouring columns of each row that
/// `carried` has an accumulator for; those start the scan, and take in the tile. The group is within one block.
void scan_tile(Builder& builder, const ReductionGroup& group, BufferId values, int64_t width,
               const Accumulator& carried);

}  // namespace nvfuser::kir
