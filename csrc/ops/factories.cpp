#include "ops/factories.h"

#include <cmath>

#include "ops/alias.h"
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

TensorView* full(const std::vector<Val*>& given_sizes, Val* fill_value, DataType dtype) {
  const std::vector<Val*> sizes = as_sizes("full", "the shape", given_sizes);
  require_scalar("full", "fill_value", fill_value);
  return define(OpKind::Full, "full", joined({maybeCastOp(dtype, fill_value)}, sizes), new_axes("full", sizes), dtype);
}

TensorView* zeros(const std::vector<Val*>& sizes, DataType dtype) { return full(sizes, literal(0), dtype); }

TensorView* ones(const std::vector<Val*>& sizes, DataType dtype) { return full(sizes, literal(1), dtype); }

TensorView* full_like(TensorView* x, Val* fill_value) {
  require_values("full_like", {x});
  return full(shape(x), fill_value, x->dtype());
}

TensorView* zeros_like(TensorView* x) { return full_like(x, literal(0)); }

TensorView* ones_like(TensorView* x) { return full_like(x, literal(1)); }

TensorView* iota(Val* length, Val* start, Val* step, DataType dtype) {
  NVF_REQUIRE(kindOf(dtype) == TypeKind::Integer || kindOf(dtype) == TypeKind::Floating,
              "iota: expected an integer or floating dtype, but got {}", dtype);
  length = as_sizes("iota", "the shape", {length})[0];
  Val* counted = define(OpKind::Iota, "iota", {length}, new_axes("iota", {length}), DataType::Int);
  Val* result = maybeCastOp(computeType(dtype), counted);
  if (step && step->constantInt() != 1) result = mul(result, iota_parameter("step", step, dtype));
  if (start && start->constantInt() != 0) result = add(result, iota_parameter("start", start, dtype));
  return maybeCastOp(dtype, result)->as<TensorView>();
}

}  // namespace nvfuser
