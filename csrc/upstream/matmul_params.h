#pragma once

// Upstream's description of a large product's kernel. Users compile this, so it is C++17.

#include "upstream/all_schedulers.h"

namespace nvfuser {

struct GemmTile {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  std::string toString() const;
};

struct MatMulTileOptions {
  GemmTile cta_tile{128, 128, 32};
  /// On Hopper this is the tile of a warpgroup.
  GemmTile warp_tile{64, 64, 32};
};

enum class MmaMacroArch : uint8_t { NoMma, Volta, Turing, Ampere, Hopper, Blackwell1CTA, Blackwell2CTA };

/// The shape of one instruction.
struct MmaMacro {
  MmaMacroArch arch = MmaMacroArch::NoMma;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  std::string toString() const;
};

class MatmulParams final : public HeuristicParams {
 public:
  struct CircularBufferOptions {
    bool circular_buffer_smem_write = false;
    /// Hopper multiplies straight from shared memory, so as in upstream it has no effect.
    bool circular_buffer_smem_read = false;
    int64_t smem_circular_buffer_stage = 2;
    int64_t smem_circular_buffer_prefetch_gap = 1;
  };
  /// The widest vectors, in elements, that the operands and the epilogue's tensors allow.
  struct SupportedVectorization {
    int64_t a = 0;
    int64_t b = 0;
    int64_t epilogue = 0;
  };
  /// How many blocks of a cluster lie along each side. Upstream's older module calls these x, y and z.
  struct ClusterDims {
    int64_t m = 1;
    int64_t n = 1;
    int64_t z = 1;
  };
  enum class CircularBufferingStrategy : uint8_t { Pipelined, WarpSpecialized };
  enum class TilingStrategy : uint8_t { OneTilePerCTA, DistributeTilesAcrossSMs, DistributeStagesAcrossSMs };
  enum class BufferingLoopLevel : uint8_t { CTATiles, WarpTiles };
  enum class TileRasterizationOrder : uint8_t { RowMajor, ColumnMajor };

  MatmulParams() : HeuristicParams(SchedulerType::Matmul) {}

  std::unique_ptr<HeuristicParams> clone() const override { return std::make_unique<MatmulParams>(*this); }
  std::string toString() const override;

  MatMulTileOptions tile_sizes;
  MmaMacro mma_macro;
  CircularBufferOptions circular_buffer_options;
  CircularBufferingStrategy circular_buffering_strategy = CircularBufferingStrategy::Pipelined;
  bool async_gmem_load_operands = false;
  SupportedVectorization supported_vec_size;
  TilingStrategy tiling_strategy = TilingStrategy::OneTilePerCTA;
  BufferingLoopLevel buffering_loop_level = BufferingLoopLevel::CTATiles;
  int64_t splitk_factor = 1;
  TileRasterizationOrder cta_order = TileRasterizationOrder::RowMajor;
  /// Tiles are visited in groups of this many rows and columns.
  std::pair<int64_t, int64_t> grid_traversal_factor{1, 1};
  ClusterDims cluster_dims;
  bool use_smem_epilogue = false;
  bool promote_prologue_smem_reuse = false;
  bool use_ldst_matrix = true;
};

}  // namespace nvfuser
