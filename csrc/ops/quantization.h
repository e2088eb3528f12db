#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

struct BlockQuantizationResults {
  TensorView* quantized_tensor;
  TensorView* block_scales;
};

/// Gives each block of the last axis a scale. Float4 takes blocks of 16, and has Float8_e4m3fn scales, which a Float
/// `global_scale` of rank 0 multiplies. Float8_e4m3fn takes blocks of 32, and has Float8_e8m0fnu scales.
/// With `swizzle_scales`, those of a matrix are stored in tiles of 128 x 4, whose padding is not written.
BlockQuantizationResults blockQuantize(TensorView* input, TensorView* global_scale = nullptr, int64_t block_size = 16,
                                       bool swizzle_scales = false, DataType dtype = DataType::Float4_e2m1fn);

/// Quantises a matrix to Float4, and lays its scales out as the next function does.
BlockQuantizationResults groupedBlockQuantize(TensorView* input, TensorView* input_offsets, TensorView* output_offsets,
                                              TensorView* global_scale = nullptr, int64_t block_size = 16,
                                              DataType dtype = DataType::Float4_e2m1fn);

/// Stores each group of a matrix's rows in tiles of its own. The offsets rise, and hold each group's first row before
/// and after padding. The result has the sizes of `input`, but is only the start of the storage that holds the tiles.
TensorView* preprocessGroupedMatmulInputSf(TensorView* input, TensorView* input_offsets, TensorView* output_offsets);

}  // namespace nvfuser
