#include "ops/random.h"

#include <cmath>

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"

namespace nvfuser {
namespace {

void require_floating(std::string_view op, DataType dtype) {
  NVF_REQUIRE(dtype != DataType::Null && kindOf(dtype) == TypeKind::Floating,
              "{}: expected a floating dtype, but got {}", op, dtype);
}

/// Standard values, in the type that `dtype` is computed in.
TensorView* draw(std::string_view op, const std::vector<Val*>& given_sizes, DataType dtype, Val* seed, Val* offset) {
  require_floating(op, dtype);
  NVF_REQUIRE(!seed == !offset, "{}: expected both rng_seed and rng_offset, or neither", op);
  const std::string name = fmt::format("random_{}", op);
  const std::vector<Val*> sizes = as_sizes(name, "the shape", given_sizes);
  const Domain axes = new_axes(name, sizes);
  const int64_t number = seed ? -1 : IrBuilder::activeFusion().nextRandomDraw();
  if (!seed) seed = offset = literal(0);
  require_integers(name, "rng_seed and rng_offset", {seed, offset});
  const std::vector state = {maybeCastOp(DataType::Int, seed), maybeCastOp(DataType::Int, offset)};
  return define(OpKind::Random, name, joined(state, sizes), axes, computeType(dtype), {number});
}

bool are_zero_and_one(const Val* a, const Val* b) {
  const auto equals = [](const Val* value, std::complex<double> number) {
    return value->value() && convertValue(*value->value(), DataType::ComplexDouble) == PolymorphicValue(number);
  };
  return equals(a, 0) && equals(b, 1);
}

bool is_small_constant(const Val* bound) {
  constexpr double kHalfOfFloatRange = 1.7e38;
  return bound->value() &&
         std::abs(std::get<double>(convertValue(*bound->value(), DataType::Double))) < kHalfOfFloatRange;
}

/// What rounds up to the excluded bound wraps around to the other, as in torch.
TensorView* rounded_below(Val* x, Val* low, Val* high, DataType dtype) {
  for (Val** value : {&x, &low, &high}) *value = maybeCastOp(dtype, *value);
  Val* reaches_high = ge(x, high);
  return where(logical_and(reaches_high, lt(low, high)), low, x)->as<TensorView>();
}

}  // namespace

TensorView* uniform(const std::vector<Val*>& sizes, Val* low, Val* high, DataType dtype, Val* seed, Val* offset) {
  require_values("uniform", {low, high});
  TensorView* unit = draw("uniform", sizes, dtype, seed, offset);
  if (are_zero_and_one(low, high)) return unit->dtype() == dtype ? unit : rounded_below(unit, low, high, dtype);
  const bool is_modest = is_small_constant(low) && is_small_constant(high);
  low = maybeCastOp(unit->dtype(), low);
  high = maybeCastOp(unit->dtype(), high);
  if (is_modest) return rounded_below(add(mul(unit, sub(high, low)), low), low, high, dtype);
  // Bounds whose distance overflows are halved, which is exact.
  Val* scale = maybeCastOp(unit->dtype(), where(isinf(sub(high, low)), literal(2), literal(1)));
  Val* start = div(low, scale);
  return rounded_below(mul(add(mul(unit, sub(div(high, scale), start)), start), scale), low, high, dtype);
}

TensorView* normal(const std::vector<Val*>& sizes, Val* mean, Val* deviation, DataType dtype, Val* seed, Val* offset) {
  require_values("normal", {mean, deviation});
  TensorView* unit = draw("normal", sizes, dtype, seed, offset);
  return maybeCastOp(dtype, are_zero_and_one(mean, deviation) ? unit : add(mul(unit, deviation), mean))
      ->as<TensorView>();
}

TensorView* rand(const std::vector<Val*>& sizes, DataType dtype, Val* seed, Val* offset) {
  Val* low = IrBuilder::create<Val>(0.0);
  return uniform(sizes, low, IrBuilder::create<Val>(1.0), dtype, seed, offset);
}

TensorView* randn(const std::vector<Val*>& sizes, DataType dtype, Val* seed, Val* offset) {
  return maybeCastOp(dtype, draw("normal", sizes, dtype, seed, offset))->as<TensorView>();
}

TensorView* rand_like(TensorView* x, Val* seed, Val* offset) {
  require_values("rand_like", {x});
  require_floating("rand_like", x->dtype());
  return rand(shape(x), x->dtype(), seed, offset);
}

TensorView* randn_like(TensorView* x, Val* seed, Val* offset) {
  require_values("randn_like", {x});
  require_floating("randn_like", x->dtype());
  return randn(shape(x), x->dtype(), seed, offset);
}

}  // namespace nvfuser
