#pragma once

// A large product is cut into tiles. TMA copies their operands through a ring in shared memory, and `wgmma` multiplies
// them there. The rounded sums are staged in shared memory too, where the epilogue reads them as it would a tensor.

#include "partition/matmul_work.h"
#include "partition/partition.h"
#include "plan/constraints.h"
#include "target/target.h"

namespace nvfuser {

/// What the choices depend on.
struct MatmulShape {
  /// A `wgmma` has this many rows, and a stage this much of the depth. It is also the side of a box.
  static constexpr int64_t kBox = 64;
  static constexpr int64_t kWarpgroup = 128;

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t panels = 1;
  int64_t least_panel = kBox;
  /// The steps along the depth, of all the terms.
  int64_t steps = 0;
  /// This many neighbouring threads of the epilogue share a row.
  int64_t lanes = 0;
  /// What a thread of the epilogue does for its columns of one row.
  int64_t instructions = 0;
  int64_t side_bytes = 0;
  int64_t stored_bytes = 0;
};

/// A large product's choices, and what follows from them.
struct MatmulTiling : MatmulChoices {
  MatmulShape shape;
  /// How many clusters run at once.
  int64_t most_clusters = 0;

  bool is_ping_pong() const { return epilogue_warps == 0; }
  int64_t tile_rows() const { return bands * MatmulShape::kBox * (is_ping_pong() ? 1 : 2); }
  int64_t panel_columns() const { return columns / shape.panels; }
  int64_t accumulators() const { return bands * columns / 2; }
  int64_t cluster() const { return cluster_down * cluster_across; }
  /// These count the clusters' tiles.
  int64_t tiles_down() const { return ceil_div(shape.rows, tile_rows() * cluster_down); }
  int64_t tiles_across() const { return ceil_div(shape.columns, panel_columns() * cluster_across); }
  int64_t tiles() const { return shape.batch * tiles_down() * tiles_across(); }
  int64_t clusters() const { return std::min(tiles(), most_clusters); }
  int64_t iterations() const { return ceil_div(tiles(), clusters()); }

  /// The consumers' warpgroups come first, then the epilogue's, and the producer's is the last.
  int64_t threads() const { return 3 * MatmulShape::kWarpgroup + epilogue_warps * kWarp; }
  int64_t registers_at_start() const { return 65536 / threads() / 8 * 8; }
  int64_t registers_of(int64_t warpgroup) const;
  /// ptxas takes a `wgmma` only if its accumulators fit the registers that a thread starts with.
  int64_t instruction_columns() const { return columns / 2 < registers_at_start() - 16 ? columns : columns / 2; }
  int64_t epilogue_registers() const { return registers_of(is_ping_pong() ? 0 : 2); }

  /// A warp of the epilogue takes one piece of the tile after another.
  int64_t warps_in_epilogue() const { return is_ping_pong() ? 4 : epilogue_warps; }
  int64_t piece_columns() const { return shape.lanes * MatmulWork::kThreadColumns; }
  int64_t pieces() const;
  int64_t stage_elements() const { return (tile_rows() + columns) * MatmulShape::kBox; }
};

struct MatmulPlan : MatmulTiling {
  MatmulWork work;
  bool uses_dependent_launch = false;
};

/// The segment has Form::Matmul.
MatmulPlan plan_matmul(const Graph& graph, const Partition& parts, const Segment& segment, const Target& target,
                       const Constraints& constraints);

/// The choices that can run, with those that are expected to be quickest first.
std::vector<MatmulChoices> matmul_candidates(const MatmulShape& shape, const Target& target,
                                             const Constraints& constraints = {});

/// What the tensor cores and the epilogue are expected to take, if memory keeps up.
int64_t expected_nanoseconds(const MatmulTiling& tiling);
int64_t library_nanoseconds(const attributes::Matmul& matmul, const Target& target);

std::string describe(const MatmulPlan& plan);

}  // namespace nvfuser
