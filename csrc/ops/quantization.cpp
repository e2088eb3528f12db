#include "ops/quantization.h"

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"
#include "ops/scale_tiles.h"
#include "support/arithmetic.h"

namespace nvfuser {
namespace {

Val* number(double value) { return IrBuilder::create<Val>(value, DataType::Float); }

TensorView* apply(std::string_view op, const std::vector<Val*>& operands) {
  return elementwise(op, operands)->as<TensorView>();
}

struct Scaling {
  TensorView* scales;
  /// Each block's elements are multiplied by this.
  TensorView* factors;
};

Scaling for_float4(TensorView* largest, TensorView* global_scale) {
  TensorView* wanted = apply("rounded_div", {largest, number(6)});
  TensorView* scales = castOp(DataType::Float8_e4m3fn, global_scale ? mul(wanted, global_scale) : wanted);
  TensorView* divisors = castOp(DataType::Float, scales);
  if (global_scale) divisors = mul(divisors, apply("rounded_div", {number(1), global_scale}));
  return {scales, apply("finite_reciprocal", {divisors})};
}

Scaling for_float8(TensorView* largest) {
  TensorView* power = apply("power_of_two_above", {mul(largest, number(1.0F / 448))});
  TensorView* factors = where(gt(power, number(0x1p-127)), apply("rounded_div", {number(1), power}), number(1));
  return {castOp(DataType::Float8_e8m0fnu, power), factors};
}

BlockQuantizationResults quantize(std::string_view op, TensorView* x, TensorView* global_scale, int64_t block_size,
                                  DataType dtype) {
  using enum DataType;
  NVF_REQUIRE(x->dtype() == Float || x->dtype() == Half || x->dtype() == BFloat16,
              "{}: expected an input of Float, Half or BFloat16, but got {}", op, x->dtype());
  NVF_REQUIRE(x->rank() > 0, "{}: expected an input of rank 1 or more, but got rank 0", op);
  NVF_REQUIRE(dtype == Float4_e2m1fn || dtype == Float8_e4m3fn,
              "{}: dtype must be Float4_e2m1fn or Float8_e4m3fn, but got {}", op, dtype);
  const int64_t expected = dtype == Float4_e2m1fn ? 16 : 32;
  NVF_REQUIRE(block_size == expected, "{}: block_size must be {} for {}, but got {}", op, expected, dtype, block_size);
  if (global_scale) {
    require_values(op, {global_scale});
    NVF_REQUIRE(dtype == Float4_e2m1fn, "{}: {} takes no global_scale", op, dtype);
    NVF_REQUIRE(global_scale->dtype() == Float && global_scale->rank() == 0,
                "{}: global_scale must be a Float tensor of rank 0, but got {}", op, global_scale->toString());
  }

  const std::vector<Val*> sizes = shape(x);
  std::vector<Val*> in_blocks = sizes;
  const std::optional<int64_t> length = sizes.back()->constantInt();
  NVF_REQUIRE(length.value_or(0) % block_size == 0,
              "{}: the last axis has {} elements, which is no multiple of the block size {}", op, *length, block_size);
  in_blocks.back() =
      length ? literal(*length / block_size) : elementwise("whole_blocks", {sizes.back(), literal(block_size)});
  in_blocks.push_back(literal(block_size));
  TensorView* blocks = reshape(maybeCastOp(Float, x)->as<TensorView>(), in_blocks);
  TensorView* largest = reduction("block_amax", blocks, {-1});
  const auto [scales, factors] = dtype == Float4_e2m1fn ? for_float4(largest, global_scale) : for_float8(largest);
  return {reshape(castOp(dtype, mul(blocks, unsqueeze(factors, -1))), sizes), scales};
}

void require_matrix(std::string_view op, std::string_view what, TensorView* x) {
  require_values(op, {x});
  NVF_REQUIRE(x->rank() == 2, "{}: {} an input of rank 2, but got rank {}", op, what, x->rank());
}

TensorView* tiled(TensorView* scales) {
  Domain axes;
  for (const int64_t tile : {kScaleTileRows, kScaleTileColumns}) {
    const std::optional<int64_t> size = scales->dims()[axes.size()]->extent()->constantInt();
    axes.push_back(
        IrBuilder::create<IterDomain>(size ? literal(round_up(*size, tile)) : unknown_extent(), IterType::Iteration));
  }
  return define(OpKind::TileScales, "tile_scales", {scales}, axes, scales->dtype());
}

TensorView* tiled_by_group(std::string_view op, TensorView* scales, TensorView* input_offsets,
                           TensorView* output_offsets) {
  std::vector<Val*> operands{scales};
  for (const auto& [name, offsets] : {std::pair("input_offsets", input_offsets), {"output_offsets", output_offsets}}) {
    require_values(op, {offsets});
    NVF_REQUIRE(offsets->rank() == 1 && kindOf(offsets->dtype()) == TypeKind::Integer,
                "{}: {} must be integers of rank 1, but got {}", op, name, offsets->toString());
    operands.push_back(maybeCastOp(DataType::Int32, offsets));
  }
  Domain axes;
  for (const IterDomain* id : scales->dims()) axes.push_back(axis_of_extent(id->extent()));
  return define(OpKind::TileScales, "tile_scales", operands, axes, scales->dtype());
}

}  // namespace

BlockQuantizationResults blockQuantize(TensorView* input, TensorView* global_scale, int64_t block_size,
                                       bool swizzle_scales, DataType dtype) {
  constexpr std::string_view op = "nv_block_quantize";
  require_values(op, {input});
  dtype = unpackedType(dtype);
  if (swizzle_scales) {
    require_matrix(op, "swizzle_block_scales needs", input);
    NVF_REQUIRE(dtype != DataType::Float8_e4m3fn, "{}: the scales of {} cannot be swizzled", op, dtype);
  }
  BlockQuantizationResults results = quantize(op, input, global_scale, block_size, dtype);
  if (swizzle_scales) results.block_scales = tiled(results.block_scales);
  return results;
}

BlockQuantizationResults groupedBlockQuantize(TensorView* input, TensorView* input_offsets, TensorView* output_offsets,
                                              TensorView* global_scale, int64_t block_size, DataType dtype) {
  constexpr std::string_view op = "nv_grouped_block_quantize";
  require_matrix(op, "expected", input);
  NVF_REQUIRE(unpackedType(dtype) == DataType::Float4_e2m1fn, "{}: dtype must be Float4_e2m1fn, but got {}", op, dtype);
  BlockQuantizationResults results = quantize(op, input, global_scale, block_size, DataType::Float4_e2m1fn);
  results.block_scales = tiled_by_group(op, results.block_scales, input_offsets, output_offsets);
  return results;
}

TensorView* preprocessGroupedMatmulInputSf(TensorView* input, TensorView* input_offsets, TensorView* output_offsets) {
  constexpr std::string_view op = "preprocess_grouped_matmul_input_sf";
  require_matrix(op, "expected", input);
  NVF_REQUIRE(input->dtype() != DataType::Float4_e2m1fn, "{}: scales cannot be of {}", op, input->dtype());
  return tiled_by_group(op, input, input_offsets, output_offsets);
}

}  // namespace nvfuser
