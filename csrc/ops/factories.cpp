#include "ops/factories.h"

#include <cmath>

#include "ops/arith.h"
#include "ops/building.h"

namespace nvfuser {
namespace {

Val* iota_parameter(std::string_view name, Val* value, DataType dtype) {
  require_scalar("iota", name, value);
  NVF_REQUIRE(kindOf(value->dtype()) <= kindOf(dtype), "iota: dtype {} cannot hold the {} {} {}", dtype, value->dtype(),
              name, value->toString());
  if (value->value()) {
    const double number = std::get<double>(convertValue(*value->value(), DataType::Double));
    NVF_REQUIRE(std::isfinite(number), "iota: {} must be finite, but got {}", name, number);
    NVF_REQUIRE(name != "step" || number != 0, "iota: step must not be 0");
  }
  return maybeCastOp(computeType(dtype), value);
}

}  // namespace

TensorView* full(const std::vector<Val*>& sizes, Val* fill_value, DataType dtype) {
  require_scalar("full", "fill_value", fill_value);
  return define(OpKind::Full, "full", joined({maybeCastOp(dtype, fill_value)}, sizes), new_axes("full", sizes), dtype);
}

TensorView* randomOp(std::string_view name, const std::vector<Val*>& sizes, DataType dtype, Val* seed, Val* offset) {
  NVF_REQUIRE(dtype == DataType::Float || dtype == DataType::Double, "{}: expected Float or Double, but got {}", name,
              dtype);
  NVF_REQUIRE(!seed == !offset, "{}: expected both rng_seed and rng_offset, or neither", name);
  const Domain axes = new_axes(name, sizes);
  const int64_t draw = seed ? -1 : IrBuilder::activeFusion().nextRandomDraw();
  if (!seed) seed = offset = literal(0);
  require_integers(name, "rng_seed and rng_offset", {seed, offset});
  const std::vector state = {maybeCastOp(DataType::Int, seed), maybeCastOp(DataType::Int, offset)};
  return define(OpKind::Random, name, joined(state, sizes), axes, dtype, {draw});
}

TensorView* iota(Val* length, Val* start, Val* step, DataType dtype) {
  NVF_REQUIRE(kindOf(dtype) == TypeKind::Integer || kindOf(dtype) == TypeKind::Floating,
              "iota: expected an integer or floating dtype, but got {}", dtype);
  Val* counted = define(OpKind::Iota, "iota", {length}, new_axes("iota", {length}), DataType::Int);
  Val* result = maybeCastOp(computeType(dtype), counted);
  if (step && step->constantInt() != 1) result = mul(result, iota_parameter("step", step, dtype));
  if (start && start->constantInt() != 0) result = add(result, iota_parameter("start", start, dtype));
  return maybeCastOp(dtype, result)->as<TensorView>();
}

}  // namespace nvfuser
