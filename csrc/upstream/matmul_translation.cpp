#include "upstream/matmul_translation.h"

#include "support/require.h"

namespace nvfuser {
namespace {

using Params = MatmulParams;

constexpr int64_t kBox = MatmulShape::kBox;
constexpr int64_t kInstructionDepth = 16;

template <class Enum, size_t N>
const char* name_in(const std::array<const char*, N>& names, Enum member) {
  return names.at(static_cast<size_t>(member));
}

/// Refuses the fields that describe another kind of kernel.
void require_our_kind(const Params& params) {
  const Params::CircularBufferOptions& ring = params.circular_buffer_options;
  const auto [a, b, epilogue] = params.supported_vec_size;
  const Params::SupportedVectorization allowed =
      params.proposed ? params.proposed->as<Params>()->supported_vec_size : params.supported_vec_size;
  const std::initializer_list<std::tuple<bool, const char*, const char*>> rules = {
      {params.circular_buffering_strategy == Params::CircularBufferingStrategy::WarpSpecialized,
       "circular_buffering_strategy", "a warp of their own always loads the operands, so it must be warp_specialized"},
      {params.async_gmem_load_operands, "async_gmem_load_operands",
       "TMA always loads the operands, so it must be true"},
      {ring.circular_buffer_smem_write, "circular_buffer_smem_write", "the operands always go through a ring"},
      {ring.smem_circular_buffer_prefetch_gap == 1, "smem_circular_buffer_prefetch_gap",
       "every free stage is filled, so it must be 1"},
      {params.tiling_strategy != Params::TilingStrategy::DistributeStagesAcrossSMs, "tiling_strategy",
       "one block takes the whole depth of a tile, so it cannot be distribute_stages_across_sms"},
      {params.splitk_factor == 1, "splitk_factor", "one block takes the whole depth of a tile, so it must be 1"},
      {params.use_smem_epilogue, "use_smem_epilogue", "the epilogue always reads its sums from shared memory"},
      {!params.promote_prologue_smem_reuse, "promote_prologue_smem_reuse",
       "the next tile's operands arrive during an epilogue, so it must be false"},
      {params.use_ldst_matrix, "use_ldst_matrix", "stmatrix always stages the sums"},
      {a == allowed.a && b == allowed.b && epilogue == allowed.epilogue, "supported_vec_size",
       "it follows from the tensors"},
      {params.cluster_dims.z == 1, "cluster_dims", "z must be 1"},
  };
  for (const auto& [holds, name, rule] : rules) NVF_REQUIRE(holds, "MatmulParams.{}: {}", name, rule);
}

class Edits {
 public:
  explicit Edits(const Params& params)
      : params_(params), before_(params.proposed ? params.proposed->as<Params>() : nullptr) {}

  /// Without a proposal, every field is the user's.
  template <class Read>
  bool has_changed(Read read) const {
    return !before_ || read(params_) != read(*before_);
  }

  template <class Read>
  auto fixed(const char* name, Read read) const {
    using Value = decltype(read(params_));
    return Fixed<Value>{name, has_changed(read) ? std::optional(read(params_)) : std::nullopt};
  }

 private:
  const Params& params_;
  const Params* before_;
};

/// The warpgroups' tile and the instruction follow from the block's tile, so an edit of those can only confirm it.
void add_tile(MatmulConstraints& fixed, const Params& params, const Edits& edits) {
  const auto [block, group] = params.tile_sizes;
  const bool has_new_group = edits.has_changed([](const Params& each) { return each.tile_sizes.warp_tile.toString(); });
  const bool has_new_macro = edits.has_changed([](const Params& each) { return each.mma_macro.toString(); });
  NVF_REQUIRE(block.k == kBox, "MatmulParams.tile_sizes: a stage is {} deep, but cta_tile.k is {}", kBox, block.k);
  fixed.takes_turns = edits.fixed("MatmulParams.buffering_loop_level", [](const Params& each) {
    return each.buffering_loop_level == Params::BufferingLoopLevel::WarpTiles;
  });
  if (has_new_group) {
    const bool takes_turns = group.m == block.m;
    NVF_REQUIRE((takes_turns || 2 * group.m == block.m) && group.n == block.n && group.k == block.k &&
                    fixed.takes_turns.value.value_or(takes_turns) == takes_turns,
                "MatmulParams.tile_sizes: two warpgroups multiply, so warp_tile must be cta_tile for warp_tiles, and "
                "half of its rows for cta_tiles; but they are {} and {}",
                group.toString(), block.toString());
    fixed.takes_turns = {"MatmulParams.tile_sizes", takes_turns};
  }
  if (has_new_macro) {
    const MmaMacro& macro = params.mma_macro;
    NVF_REQUIRE(macro.arch == MmaMacroArch::Hopper && macro.m == kBox && macro.k == kInstructionDepth,
                "MatmulParams.mma_macro: expected hopper's 64 x n x 16, but got {}", macro.toString());
    fixed.instruction_columns = {"MatmulParams.mma_macro", macro.n};
  }
  fixed.tile = edits.fixed("MatmulParams.tile_sizes", [](const Params& each) {
    return std::pair(each.tile_sizes.cta_tile.m, each.tile_sizes.cta_tile.n);
  });
  if (has_new_group) fixed.tile.value = {block.m, block.n};
}

/// Our tiles go down a band of rows and then across it. In column-major order, one band has all the rows.
Fixed<int64_t> band_of(const Params& params, const Edits& edits) {
  const auto [rows, columns] = params.grid_traversal_factor;
  const bool has_new_factor = edits.has_changed([](const Params& each) { return each.grid_traversal_factor; });
  if (params.cta_order == Params::TileRasterizationOrder::ColumnMajor) {
    NVF_REQUIRE(!has_new_factor || (rows == 1 && columns == 1),
                "MatmulParams.grid_traversal_factor: with column_major it must be (1, 1), but it is ({}, {})", rows,
                columns);
    return {"MatmulParams.cta_order", INT32_MAX};
  }
  NVF_REQUIRE(rows >= 1 && columns == 1,
              "MatmulParams.grid_traversal_factor: expected a positive number of rows and 1 column, but got ({}, {})",
              rows, columns);
  return {"MatmulParams.grid_traversal_factor", has_new_factor ? std::optional(rows) : std::nullopt};
}

}  // namespace

std::string GemmTile::toString() const { return fmt::format("GemmTile({}, {}, {})", m, n, k); }

std::string MmaMacro::toString() const { return fmt::format("{}_{}_{}_{}", name_in(kMmaArchNames, arch), m, n, k); }

std::string MatmulParams::toString() const {
  const CircularBufferOptions& ring = circular_buffer_options;
  return fmt::format(
      "MatmulParams(cta_tile={}, warp_tile={}, mma_macro={}, circular_buffer_options=({}, {}, {}, {}), "
      "circular_buffering_strategy={}, async_gmem_load_operands={}, supported_vec_size=({}, {}, {}), "
      "tiling_strategy={}, buffering_loop_level={}, splitk_factor={}, cta_order={}, grid_traversal_factor=({}, {}), "
      "cluster_dims=({}, {}, {}), use_smem_epilogue={}, promote_prologue_smem_reuse={}, use_ldst_matrix={}, "
      "lparams={}, cparams={})",
      tile_sizes.cta_tile.toString(), tile_sizes.warp_tile.toString(), mma_macro.toString(),
      ring.circular_buffer_smem_write, ring.circular_buffer_smem_read, ring.smem_circular_buffer_stage,
      ring.smem_circular_buffer_prefetch_gap, name_in(kBufferingStrategyNames, circular_buffering_strategy),
      async_gmem_load_operands, supported_vec_size.a, supported_vec_size.b, supported_vec_size.epilogue,
      name_in(kTilingStrategyNames, tiling_strategy), name_in(kLoopLevelNames, buffering_loop_level), splitk_factor,
      name_in(kTileOrderNames, cta_order), grid_traversal_factor.first, grid_traversal_factor.second, cluster_dims.m,
      cluster_dims.n, cluster_dims.z, use_smem_epilogue, promote_prologue_smem_reuse, use_ldst_matrix,
      lparams.toString(), cparams.toString());
}

std::unique_ptr<MatmulParams> params_of(const MatmulPlan& plan) {
  auto params = std::make_unique<MatmulParams>();
  params->tile_sizes = {{plan.tile_rows(), plan.columns, kBox}, {plan.bands * kBox, plan.columns, kBox}};
  params->mma_macro = {MmaMacroArch::Hopper, kBox, plan.instruction_columns(), kInstructionDepth};
  params->circular_buffer_options = {.circular_buffer_smem_write = true, .smem_circular_buffer_stage = plan.stages};
  params->circular_buffering_strategy = Params::CircularBufferingStrategy::WarpSpecialized;
  params->async_gmem_load_operands = params->use_smem_epilogue = true;
  params->supported_vec_size = {MatmulWork::kThreadColumns, MatmulWork::kThreadColumns, plan.work.width};
  params->tiling_strategy = Params::TilingStrategy::DistributeTilesAcrossSMs;
  params->buffering_loop_level =
      plan.is_ping_pong() ? Params::BufferingLoopLevel::WarpTiles : Params::BufferingLoopLevel::CTATiles;
  params->grid_traversal_factor = {plan.band, 1};
  params->cluster_dims = {plan.cluster_down, plan.cluster_across};
  return params;
}

MatmulConstraints constraints_of(const MatmulParams& params) {
  require_our_kind(params);
  const Edits edits(params);
  MatmulConstraints fixed{
      .cluster = edits.fixed("MatmulParams.cluster_dims",
                             [](const Params& each) { return std::pair(each.cluster_dims.m, each.cluster_dims.n); }),
      .stages = edits.fixed("MatmulParams.smem_circular_buffer_stage",
                            [](const Params& each) { return each.circular_buffer_options.smem_circular_buffer_stage; }),
      .band = band_of(params, edits),
      .is_persistent = params.tiling_strategy == Params::TilingStrategy::DistributeTilesAcrossSMs};
  add_tile(fixed, params, edits);
  return fixed;
}

}  // namespace nvfuser
