// Elementwise ops that are made of the table's.

#include "ops/arith.h"
#include "ops/building.h"
#include "ops/promotion.h"

namespace nvfuser {
namespace {

/// The operands in the type that one op over all of them would compute in.
std::vector<Val*> promoted(std::string_view op, std::vector<Val*> operands) {
  require_values(op, operands);
  const DataType dtype = computeType(promoteOperands(operands));
  for (Val*& operand : operands) operand = maybeCastOp(dtype, operand);
  return operands;
}

void require_ordered(std::string_view op, Val* x) {
  require_values(op, {x});
  NVF_REQUIRE(kindOf(x->dtype()) != TypeKind::Complex, "{}: complex numbers have no order, but got {}", op, x->dtype());
}

Val* replaced_where(std::string_view comparison, Val* x, Val* bound, Val* replacement) {
  // A bound need not fit in a narrow integer.
  const bool is_wide = kindOf(x->dtype()) == TypeKind::Floating || x->dtype() == DataType::UInt64;
  Val* condition = elementwise(comparison, {is_wide ? x : maybeCastOp(DataType::Int, x), bound});
  return where(condition, maybeCastOp(x->dtype(), replacement), x);
}

}  // namespace

Val* addcmul(Val* a, Val* b, Val* c, Val* s) {
  const std::vector<Val*> x = promoted("addcmul", {a, b, c, s});
  return add(x[0], mul(mul(x[3], x[1]), x[2]));
}

Val* add_alpha(Val* a, Val* b, Val* s) {
  const std::vector<Val*> x = promoted("add_alpha", {a, b, s});
  return add(x[0], mul(x[1], x[2]));
}

Val* sub_alpha(Val* a, Val* b, Val* s) {
  const std::vector<Val*> x = promoted("sub_alpha", {a, b, s});
  return sub(x[0], mul(x[1], x[2]));
}

Val* clamp(Val* x, Val* low, Val* high) {
  require_ordered("clamp", x);
  if (!low && !high) return set(x);
  const bool is_floating = kindOf(x->dtype()) == TypeKind::Floating;
  Val* result = x;
  if (low) result = is_floating ? maximum(result, low) : replaced_where("lt", result, low, low);
  if (high) result = is_floating ? minimum(result, high) : replaced_where("gt", result, high, high);
  return maybeCastOp(x->dtype(), result);
}

Val* threshold(Val* x, Val* bound, Val* value) {
  require_ordered("threshold", x);
  require_values("threshold", {bound, value});
  return replaced_where("le", x, bound, value);
}

}  // namespace nvfuser
