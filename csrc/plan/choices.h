#pragma once

#include <string>

#include "index/traced.h"

namespace nvfuser {

/// How a block covers a stretch of the rows, or of the columns, from the inside out.
struct Tiling {
  /// A thread loads this many neighbouring elements at once.
  int64_t vector_width = 1;
  int64_t threads = 1;
  /// A thread has this many vectors in flight.
  int64_t unroll = 1;
  /// These threads get no work, so that each unrolled iteration moves on by whole runs of memory and need not divide.
  int64_t idle = 0;

  int64_t stride() const { return vector_width * (threads - idle); }
  int64_t tile() const { return stride() * unroll; }
  bool operator==(const Tiling&) const = default;
};

/// Which blocks share a row. Those of a grid never wait for each other, since other streams or a green context may keep
/// some off the GPU: the kernel is launched again after each phase of reductions.
enum class Split : uint8_t { Block, Cluster, Grid };

/// For pointwise work in rows: whether the grid's x counts all the tiles, or leaves the rows or the columns to its y.
enum class GridOrder : uint8_t { Flat, ColumnsInX, RowsInX };

/// Every free decision about one kernel. All else about it follows from these, its workload and the target.
struct Choices {
  Tiling rows;
  Tiling columns;
  /// The elements before a row's first aligned vector and after its last are taken singly.
  bool peels = false;
  Split split = Split::Block;
  int64_t blocks_per_row = 1;
  /// Each block's share of a row is one tile, which stays in registers between passes. Otherwise blocks loop over
  /// tiles, and each pass reads its operands again.
  bool is_persistent = true;
  /// This many blocks must fit on an SM together, which caps their registers. 0 leaves that to the compiler.
  int64_t blocks_per_sm = 0;
  /// A persistent kernel that reduces inner rows transposes the operands that run down them in shared memory, as
  /// pointwise work always does.
  bool transposes = false;
  /// A block's rows are too short and odd for vectors, but together they are one run of memory. It moves that run in
  /// vectors, through shared memory. See plan/runs.h.
  bool moves_runs = false;
  /// Transposed operands are read in vectors of this width.
  int64_t transposed_width = 1;
  GridOrder grid_order = GridOrder::Flat;
  /// The grid's y continues in its z.
  bool folds_grid_y = false;

  /// Chained reductions share a pass, by online softmax or Welford's algorithm.
  bool is_online = false;
  /// A persistent kernel keeps values in registers for later passes, where that is cheaper than recomputing them.
  bool keeps_values = false;
  /// Later passes over a streamed row read what an earlier one wrote, where that is less than it was made from.
  bool reads_back = false;
  /// Streamed tiles are copied into shared memory ahead of their use, through this many pipeline stages; 0 if not.
  int64_t stages = 0;
  /// This many more tiles, the first of each row, stay in shared memory for later passes.
  int64_t persistent_tiles = 0;
  /// Blocks that loop over the rows ask L2 for their next ones.
  bool prefetches = false;
  /// Threads with many accumulators regroup to combine them, along a row and down a column. See device/regroup.cuh.
  bool regroups_rows = false;
  bool regroups_columns = false;
  /// The kernel uses programmatic dependent launch: it starts while the one before it drains.
  bool uses_dependent_launch = false;
  /// The first this many blocks prefetch their first tiles to L2 before they wait for the previous kernel.
  int64_t early_blocks = 0;
  /// Its shared memory keeps an SM from holding more than `blocks_per_sm`. The next launch can then be admitted early,
  /// since its blocks cannot crowd onto the SMs that are free first.
  bool fills_sm = false;
  /// If it is not 0, the kernel is general: it takes the numbers of threads for the rows and for the columns as
  /// arguments, and its blocks may have up to this many. See plan/general.h.
  int64_t most_threads = 0;

  int64_t threads() const { return rows.threads * columns.threads; }
  /// How many tiles of a row of this length each block takes.
  Traced column_iterations(Traced length) const {
    return ceil_div(peels ? length - length % columns.vector_width : length, blocks_per_row * columns.tile());
  }
  bool operator==(const Choices&) const = default;
  std::string to_string() const;
  std::string name() const;
};

/// Every free decision about the kernel of a product of few rows. A block takes one tile of features after another, and
/// goes along the depth of each in steps.
struct ProductChoices {
  /// This many warps take different features.
  int64_t feature_warps = 1;
  /// This many share the depth of those features.
  int64_t depth_warps = 1;
  /// The blocks of a cluster share it too.
  int64_t cluster = 1;
  /// In a step, a lane has this many vectors of each weight row in flight.
  int64_t runs = 1;
  /// A block takes this many tiles.
  int64_t tiles_in_block = 1;
  int64_t blocks_per_sm = 1;
  /// Before it waits for the kernel ahead of it, a block loads its first step if its weights are settled. Otherwise it
  /// only asks L2 for them.
  bool loads_early = false;
  /// Each run's registers are loaded again as soon as it is multiplied, and not after the whole step.
  bool reloads_each_run = false;
  /// It takes at most half of an SM, which leaves room for the kernels before and after it.
  bool shares_sm = false;
  /// What the epilogue reads is loaded before a tile's steps, and not after them.
  bool preloads_epilogue = false;
  bool uses_dependent_launch = false;

  int64_t warps() const { return feature_warps * depth_warps; }
  bool operator==(const ProductChoices&) const = default;
  std::string to_string() const;
  std::string name() const;
};

}  // namespace nvfuser
