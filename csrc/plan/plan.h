#pragma once

#include "plan/target.h"
#include "plan/workload.h"

namespace nvfuser {

/// How a block covers a stretch of the rows, or of the columns. From the inside out:
struct Tiling {
  /// Neighbouring elements that one thread loads at once.
  int64_t lanes = 1;
  int64_t threads = 1;
  /// Vectors that a thread has in flight, unrolled.
  int64_t steps = 1;

  int64_t tile() const { return lanes * threads * steps; }
};

/// Which blocks share a row.
enum class Spread : uint8_t { Block, Cluster, Grid };

/// How a loop over tiles uses shared memory, into which they are copied ahead of their turn.
struct Staging {
  std::vector<ValueId> loads;
  /// The first tiles of a row stay there for later passes.
  int64_t parked = 0;
  /// The others take turns in this many places.
  int64_t ring = 0;
};

struct Plan {
  Tiling rows;
  Tiling columns;
  /// Each row's vectors are shifted to align with this offset, which leaves a ragged one at either end.
  std::optional<Index> peeled_for;
  Spread spread = Spread::Block;
  /// How many blocks share a row.
  int64_t parts = 1;
  /// Each block's part of a row is one tile, which stays in registers between passes. Otherwise blocks
  /// loop over tiles, and each pass reads its operands again.
  bool is_resident = true;
  /// How many blocks must fit on an SM together; 0 leaves that to the compiler.
  int64_t blocks_per_sm = 0;
  /// The lanes with which transposed operands are read.
  int64_t transposed_lanes = 1;
  /// It is launched while the kernel before it drains, and waits for that before it touches memory.
  bool starts_early = false;
  std::optional<Staging> staging;

  int64_t threads() const { return rows.threads * columns.threads; }
  /// How many tiles of a row each block takes.
  int64_t column_trips(const Workload& work) const {
    return ceil_div(work.columns + (peeled_for ? columns.lanes - 1 : 0), parts * columns.tile());
  }
};

/// Choices that replace the planner's own where they are not 0. It adapts the rest to them.
struct PlanHints {
  int64_t block_threads = 0;
  int64_t steps = 0;
  /// How many a thread needs, as learnt from a kernel that spilled.
  int64_t registers = 0;
  /// Kernels that keep column totals give each thread fewer columns and more registers.
  bool totals_are_crowded = false;
};

Plan make_plan(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints = {});

/// How many blocks should go round these rows if they keep column totals; 0 if they should not.
int64_t row_blocks_for(int64_t rows, int64_t columns, const Target& target, const PlanHints& hints);

/// The plan in words.
std::string describe(const Workload& work, const Plan& plan);

}  // namespace nvfuser
