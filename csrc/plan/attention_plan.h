#pragma once

#include <algorithm>

#include "plan/attention_workload.h"
#include "plan/constraints.h"
#include "target/target.h"

namespace nvfuser {

/// The choices for a kernel of attention, and all that follows from them. A warp takes a tile of keys at a time, and
/// the tiles are dealt to a head's blocks in turn, so that those share the part of a cache that is not masked.
struct AttentionPlan : AttentionChoices {
  AttentionWorkload work;
  /// How the lanes of a key cover its depth, and the columns of its value.
  Tiling depth;
  Tiling columns;
  Split split = Split::Block;
  bool uses_dependent_launch = false;

  bool is_on_tensor_cores() const { return uses_tensor_cores.value_or(false); }
  int64_t warps() const { return threads / kWarp; }
  /// A warp has this many keys side by side.
  int64_t slots() const { return kWarp / lanes; }
  int64_t keys_per_warp() const { return slots() * keys_in_flight; }
  int64_t query_tiles() const { return ceil_div(work.queries, queries); }
  /// A thread accumulates this many columns for each query.
  int64_t own_columns() const { return columns.vector_width * columns.unroll; }

  /// The first threads of a block share out its results.
  int64_t results() const { return queries * columns.tile(); }
  int64_t holders() const { return std::clamp(ceil_pow2(results()), kWarp, threads); }
  int64_t results_per_holder() const { return ceil_div(results(), holders()); }

  /// These count the 32-bit words of shared memory for the queries, and for what warps and blocks exchange.
  int64_t query_words() const { return queries * depth.tile() / (is_on_tensor_cores() ? 2 : 1); }
  int64_t warp_exchange_words() const { return warps() * (round_up(results(), kWarp) + 2 * queries); }
  int64_t cluster_exchange_words() const { return 4 + kFields * results_per_holder() * holders(); }
  int64_t shared_bytes() const;

  /// In `mma.sync`, this many lanes share a query or a key, and a warp has places for this many of either.
  static constexpr int64_t kQuad = 4;
  static constexpr int64_t kQuads = kWarp / kQuad;
  /// A partial result is a maximum, a sum of exponentials and a weighted sum.
  static constexpr int64_t kFields = 3;
};

AttentionPlan plan_attention(AttentionWorkload work, const Target& target, Constraints constraints);

/// The choices that are asked for, and then others that fix one more at a neighbour of the planner's. All can run.
std::vector<AttentionChoices> attention_candidates(const AttentionWorkload& work, const Target& target,
                                                   Constraints constraints);

/// The plan in words.
std::string describe(const AttentionPlan& plan);

}  // namespace nvfuser
