#pragma once

#include <array>

#include "plan/edits.h"

namespace nvfuser {

/// Blocks that share a row run as one wave, so their registers are capped.
constexpr int64_t kStreamingRegisters = 64;
constexpr int64_t kMostGridY = 65535;

/// How a block covers a stretch of the rows, or of the columns. From the inside out:
struct Tiling {
  /// Neighbouring elements that one thread loads at once.
  int64_t vector_width = 1;
  int64_t threads = 1;
  /// Vectors that a thread has in flight, unrolled.
  int64_t unroll = 1;
  /// Threads left without work, so that each step moves on by whole runs of memory and no step has to divide.
  int64_t idle = 0;

  int64_t stride() const { return vector_width * (threads - idle); }
  int64_t tile() const { return stride() * unroll; }
};

/// Which blocks share a row. Those of a grid never wait for each other, since other streams or a green context may keep
/// some off the GPU: the kernel is launched again after each round of reductions.
enum class Split : uint8_t { Block, Cluster, Grid };

/// For pointwise work in rows: whether the grid's x counts all the tiles, or leaves the rows or the columns to its y.
enum class GridOrder : uint8_t { Flat, ColumnsInX, RowsInX };

/// How a loop over tiles uses shared memory, into which they are copied ahead of their turn.
struct Staging {
  std::vector<ValueId> loads;
  /// The first tiles of a row stay there for later passes.
  int64_t persistent_tiles = 0;
  /// The others take turns in this many places.
  int64_t stages = 0;
  /// Whether a pass finds what the one before it left there, as it does within one launch.
  bool outlasts_pass = true;
};

struct Plan {
  Tiling rows;
  Tiling columns;
  /// Each row's vectors align with this offset. The elements before the first and after the last are taken singly.
  std::optional<Index> peeled_for;
  Split split = Split::Block;
  /// How many blocks share a row.
  int64_t blocks_per_row = 1;
  /// Each block's part of a row is one tile, which stays in registers between passes. Otherwise blocks
  /// loop over tiles, and each pass reads its operands again.
  bool is_persistent = true;
  /// How many blocks must fit on an SM together; 0 leaves that to the compiler.
  int64_t blocks_per_sm = 0;
  /// The lanes with which transposed operands are read.
  int64_t transposed_width = 1;
  /// It is launched while the kernel before it drains, and waits for that before it touches memory.
  bool uses_dependent_launch = false;
  /// Blocks that go round the rows ask for their next ones a turn ahead.
  bool prefetches = false;
  std::optional<Staging> staging;
  GridOrder grid_order = GridOrder::Flat;
  /// The grid's y continues in its z.
  bool folds_grid_y = false;

  int64_t threads() const { return rows.threads * columns.threads; }
  /// How many tiles of a row each block takes.
  int64_t column_iterations(const Workload& work) const {
    return ceil_div(work.columns - (peeled_for ? work.columns % columns.vector_width : 0),
                    blocks_per_row * columns.tile());
  }
  /// Whether a pass reads memory again, waits for other blocks, or is all that a large block keeps its row for.
  bool has_expensive_passes(const Workload& work) const;
  /// How many times the kernel is launched.
  int64_t launches(const Workload& work) const;
  std::array<int64_t, 3> pointwise_grid(const Workload& work) const;
};

/// Choices that replace the planner's own where they are not 0. It adapts the rest to them.
struct PlanHints {
  int64_t block_threads = 0;
  int64_t steps = 0;
  /// How many a thread needs, as learnt from a kernel that spilled.
  int64_t registers = 0;
  /// Kernels that keep column totals give each thread fewer columns and more registers.
  bool totals_are_crowded = false;
  /// These come last, and are honoured or refused.
  PlanEdits edits;
};

Plan make_plan(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints = {});

/// How many blocks should go round these rows if they keep column totals; 0 if they should not.
int64_t row_blocks_for(int64_t rows, int64_t columns, const Target& target, const PlanHints& hints);

/// How many blocks an SM holds if each thread has this many registers.
int64_t blocks_with(int64_t registers, int64_t threads, const Target& target);

/// How many blocks can share each row, if they are to run as one wave and each is to have a tile.
int64_t parts_with_room(const Workload& work, const Plan& plan, int64_t blocks_per_sm, const Target& target);

/// The plan in words.
std::string describe(const Workload& work, const Plan& plan);

}  // namespace nvfuser
