#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"
#include "ops/reduction_table.h"

namespace nvfuser {
namespace {

TensorView* cast_to(DataType dtype, TensorView* x) { return maybeCastOp(dtype, x)->as<TensorView>(); }

std::vector<int64_t> reduced_axes(std::string_view op, TensorView* x, const std::vector<int64_t>& axes) {
  require_values(op, {x});
  if (x->rank() == 0) {  // as in torch, it answers to 0 and -1
    require_distinct_axes(op, axes, 1);
    return {};
  }
  NVF_REQUIRE(!axes.empty(), "{}: expected at least one axis to reduce, but got none", op);
  return require_distinct_axes(op, axes, x->rank());
}

TensorView* restore_axes(TensorView* reduced, const std::vector<int64_t>& axes) {
  std::vector<bool> is_new(reduced->rank() + axes.size());
  for (const int64_t axis : axes) is_new[axis] = true;
  return broadcast(reduced, is_new);
}

void require_accepted(std::string_view name, const ReductionOp& op, DataType dtype) {
  NVF_REQUIRE(op.combiner().accepts(kindOf(dtype)), "{}: expected {} elements, but got {}", name,
              op.combiner().accepted_in_words(), dtype);
}

Val* element_count(TensorView* x, const std::vector<int64_t>& axes) {
  Val* count = axes.empty() ? literal(1) : size(x, axes[0]);
  for (size_t i = 1; i < axes.size(); ++i) count = mul(count, size(x, axes[i]));
  return count;
}

/// Double has no wider type to be summed in, so a first estimate is corrected by the mean of what it leaves. Working
/// on halves keeps the largest numbers from overflowing.
TensorView* corrected_mean(TensorView* x, const std::vector<int64_t>& axes, Val* count) {
  Val* half = IrBuilder::create<Val>(0.5, DataType::Double);
  TensorView* halves = mul(x, half);
  TensorView* estimate = sum(mul(halves, reciprocal(castOp(DataType::Double, count))), axes);
  TensorView* correction = div(sum(sub(halves, restore_axes(estimate, axes)), axes), count);
  return div(where(isfinite(estimate), add(estimate, correction), estimate), half);
}

// It makes two passes, because a sum of raw squares cancels badly.
VarMeanResult moments(std::string_view op, TensorView* x, const std::vector<int64_t>& given_axes, int64_t correction,
                      bool keep_dim) {
  const std::vector<int64_t> axes = reduced_axes(op, x, given_axes);
  NVF_REQUIRE(kindOf(x->dtype()) >= TypeKind::Floating, "{}: expected a floating or complex tensor, but got {}", op,
              x->dtype());
  NVF_REQUIRE(correction >= 0, "{}: correction must not be negative, but got {}", op, correction);
  Val* count = element_count(x, axes);
  Val* freedom = correction == 0 ? count : maximum(sub(count, literal(correction)), literal(0));

  TensorView* wide = cast_to(computeType(x->dtype()), x);
  TensorView* mean = centre_of(wide, axes);
  TensorView* deviation = sub(wide, restore_axes(mean, axes));
  if (kindOf(x->dtype()) == TypeKind::Complex) deviation = abs(deviation);
  TensorView* var = cast_to(realType(x->dtype()), div(sum(mul(deviation, deviation), axes), freedom));
  mean = cast_to(x->dtype(), mean);
  return keep_dim ? VarMeanResult{restore_axes(var, axes), restore_axes(mean, axes)} : VarMeanResult{var, mean};
}

}  // namespace

TensorView* reduction(std::string_view name, TensorView* x, const std::vector<int64_t>& given_axes, bool keep_dim,
                      DataType dtype) {
  const ReductionOp& op = reduction_named(name);
  require_values(name, {x});
  const bool accumulates = op.has(Trait::Accumulates);
  NVF_REQUIRE(accumulates || dtype == DataType::Null,
              "{}: dtype must be DataType.Null, but got {}; cast the operand instead", name, dtype);
  if (dtype == DataType::Null)
    dtype = accumulates && kindOf(x->dtype()) < TypeKind::Floating ? DataType::Int : x->dtype();
  const std::vector<int64_t> axes = reduced_axes(name, x, given_axes);
  require_accepted(name, op, dtype);
  Domain domain = axes_like(x->dims());
  for (const int64_t axis : axes)
    domain[axis] = IrBuilder::create<IterDomain>(domain[axis]->extent(), IterType::Reduction);
  TensorView* operand = cast_to(computeType(dtype), cast_to(dtype, x));
  TensorView* result = cast_to(dtype, define(OpKind::Reduce, name, {operand}, domain, operand->dtype(), axes));
  return keep_dim ? restore_axes(result, axes) : result;
}

TensorView* scan(std::string_view name, TensorView* x, int64_t axis) {
  const std::vector<int64_t> axes = reduced_axes(name, x, {axis});
  require_accepted(name, scan_named(name), x->dtype());
  if (axes.empty()) return set(x);
  TensorView* operand = cast_to(computeType(x->dtype()), x);
  Domain domain = axes_like(x->dims());
  if (const IterDomain* along = domain[axes[0]]; along->isExpanded()) domain[axes[0]] = axis_of_extent(along->extent());
  return cast_to(x->dtype(), define(OpKind::Scan, name, {operand}, domain, operand->dtype(), axes));
}

TensorView* centre_of(TensorView* x, const std::vector<int64_t>& given_axes, bool keep_dim) {
  const std::vector<int64_t> axes = reduced_axes("var_mean", x, given_axes);
  if (kindOf(x->dtype()) == TypeKind::Complex)
    return complex(centre_of(real(x), axes, keep_dim), centre_of(imag(x), axes, keep_dim));
  Val* count = element_count(x, axes);
  TensorView* mean = nullptr;
  if (x->dtype() == DataType::Double) {
    mean = corrected_mean(x, axes, count);
  } else {
    TensorView* total = sum(x, axes, false, DataType::Double);
    mean = cast_to(x->dtype(), elementwise("sum_over_count", {total, count})->as<TensorView>());
  }
  return keep_dim ? restore_axes(mean, axes) : mean;
}

VarMeanResult variance_mean(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim) {
  return moments("var_mean", x, axes, correction, keep_dim);
}

TensorView* variance(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim) {
  return moments("var", x, axes, correction, keep_dim).var;
}

}  // namespace nvfuser
