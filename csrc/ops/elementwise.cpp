#include "ops/elementwise.h"

#include <algorithm>

#include "ops/arith.h"
#include "ops/building.h"
#include "ops/promotion.h"
#include "ops/reduction_table.h"

namespace nvfuser {
namespace {

bool is_unit(const IterDomain* id) { return id->extent()->constantInt() == 1; }

/// The axis that results where two operands' axes meet. Sizes that are not literals are checked at run time.
const IterDomain* meet(std::string_view op, size_t position, const IterDomain* a, const IterDomain* b) {
  if (!a || is_unit(a)) return b;
  if (is_unit(b)) return a;
  const auto size_a = a->extent()->constantInt();
  const auto size_b = b->extent()->constantInt();
  NVF_REQUIRE(!size_a || !size_b || size_a == size_b, "{}: the operands have sizes {} and {} on axis {}", op, *size_a,
              *size_b, position);
  if (a->getIterType() == IterType::Iteration) return a;
  if (b->getIterType() == IterType::Iteration) return b;
  const IterType type = a->isBroadcast() && b->isBroadcast() ? IterType::Broadcast : IterType::Symbolic;
  Val* extent = size_a || a->extent() == b->extent() ? a->extent() : size_b ? b->extent() : unknown_extent();
  return IrBuilder::create<IterDomain>(extent, type);
}

Val* define_pointwise(OpKind kind, std::string_view op, const std::vector<Val*>& operands, DataType dtype) {
  std::vector<Domain> domains;
  for (Val* operand : operands) {
    if (operand->isA<TensorView>()) domains.push_back(operand->as<TensorView>()->dims());
  }
  if (domains.empty()) {
    Val* result = IrBuilder::create<Val>(dtype);
    IrBuilder::create<Expr>(kind, std::string(op), operands, std::vector{result});
    return result;
  }
  Domain axes(std::ranges::max(domains, {}, &Domain::size).size());
  for (size_t position = 0; position < axes.size(); ++position) {
    const IterDomain* met = nullptr;
    for (const Domain& domain : domains) {
      const size_t missing = axes.size() - domain.size();
      if (position >= missing) met = meet(op, position, met, domain[position - missing]);
    }
    axes[position] = axis_like(met);
  }
  return define(kind, op, operands, axes, dtype);
}

DataType operand_type(const ElementwiseOp& op, DataType promoted) {
  if (op.result == Result::Logical) return DataType::Bool;
  if (op.result == Result::Moved || op.result == Result::Selected) return promoted;
  if (op.result == Result::Floating && kindOf(promoted) < TypeKind::Floating) return DataType::Float;
  return computeType(promoted);
}

DataType result_type(const ElementwiseOp& op, DataType operands) {
  if (op.result == Result::Boolean) return DataType::Bool;
  if (op.result == Result::Complex) return promoteType(operands, DataType::ComplexFloat);
  return op.result == Result::KeptReal ? realType(operands) : operands;
}

}  // namespace

Val* elementwise(std::string_view name, const std::vector<Val*>& operands) {
  const ElementwiseOp& op = op_named(name);
  NVF_REQUIRE(std::ssize(operands) == op.arity, "{}: expected {} operands, but got {}", name, op.arity,
              operands.size());
  require_values(name, operands);
  const int conditions = op.result == Result::Selected ? 1 : 0;
  NVF_REQUIRE(conditions == 0 || operands[0]->dtype() == DataType::Bool, "{}: the condition must be Bool, but got {}",
              name, operands[0]->dtype());

  const DataType promoted = promoteOperands({operands.begin() + conditions, operands.end()});
  const DataType computed = operand_type(op, promoted);
  NVF_REQUIRE(op.accepts(kindOf(computed)), "{}: expected {} operands, but got {}", name, op.accepted_in_words(),
              promoted);
  NVF_REQUIRE(!op.has(Trait::RefusesNarrow) || !isNarrowFloat(promoted), "{}: expected Float or Double, but got {}",
              name, promoted);

  std::vector<Val*> cast = operands;
  for (int i = conditions; i < op.arity; ++i) cast[i] = maybeCastOp(computed, cast[i]);
  Val* result = define_pointwise(OpKind::Elementwise, name, cast, result_type(op, computed));
  const bool rounds_back = isNarrowFloat(promoted) && (op.result == Result::Kept || op.result == Result::KeptReal);
  return rounds_back ? castOp(promoted, result) : result;
}

void require_table_types(const Expr& expr) {
  const std::string& name = expr.opName();
  const DataType dtype = expr.inputs().back()->dtype();
  if (expr.kind() == OpKind::Reduce || expr.kind() == OpKind::Scan) {
    const ReductionOp& op = expr.kind() == OpKind::Scan ? scan_named(name) : reduction_named(name);
    NVF_REQUIRE(!isNarrowFloat(dtype) && op.combiner().accepts(kindOf(dtype)),
                "{}: it is not computed in {}, but got {}", name, dtype, expr.toString());
  }
  if (expr.kind() != OpKind::Elementwise) return;
  const ElementwiseOp& op = op_named(name);
  NVF_REQUIRE(std::ssize(expr.inputs()) == op.arity, "{}: expected {} operands, but got {}", name, op.arity,
              expr.toString());
  const DataType computed = operand_type(op, dtype);
  NVF_REQUIRE(op.accepts(kindOf(computed)), "{}: expected {} operands, but got {}", name, op.accepted_in_words(),
              expr.toString());
  for (int i = 0; i < op.arity; ++i) {
    const DataType expected = i == 0 && op.result == Result::Selected ? DataType::Bool : computed;
    NVF_REQUIRE(expr.input(i)->dtype() == expected, "{}: expected operand {} to be cast to {}, but got {}", name, i,
                expected, expr.toString());
  }
  NVF_REQUIRE(expr.output(0)->dtype() == result_type(op, computed), "{}: expected a result of {}, but got {}", name,
              result_type(op, computed), expr.toString());
}

Val* castOp(DataType dtype, Val* value) {
  require_values("cast", {value});
  NVF_REQUIRE(dtype != DataType::Null, "cast: expected a data type, but got DataType.Null");
  return define_pointwise(OpKind::Cast, "cast", {value}, dtype);
}

Val* maybeCastOp(DataType dtype, Val* value) { return value->dtype() == dtype ? value : castOp(dtype, value); }

}  // namespace nvfuser
