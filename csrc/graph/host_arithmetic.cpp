#include "graph/host_arithmetic.h"

#include "ops/op_table.h"

namespace nvfuser {
namespace {

using Answer = std::optional<PolymorphicValue>;

Answer apply(const ElementwiseOp& op, std::span<const PolymorphicValue> operands, bool is_for_size) {
  const PolymorphicValue& a = operands.front();
  const PolymorphicValue& b = operands.back();
  if (op.result == Result::Moved && !op.has(Trait::EndsKernel)) return a;
  if (op.result == Result::Selected) return operands[std::get<bool>(a) ? 1 : 2];
  if (kindOf(a) == TypeKind::Boolean && op.on_bools) return op.on_bools(std::get<bool>(a), std::get<bool>(b));
  if (kindOf(a) <= TypeKind::Integer) {
    const auto integer = [](const PolymorphicValue& x) { return std::get<int64_t>(convertValue(x, DataType::Int)); };
    return op.on_integers ? op.on_integers(integer(a), integer(b)) : std::nullopt;
  }
  if (kindOf(a) != TypeKind::Floating) return std::nullopt;
  const Answer exact = op.on_reals ? op.on_reals(std::get<double>(a), std::get<double>(b)) : std::nullopt;
  return exact || !is_for_size || !op.for_sizes ? exact : op.for_sizes(std::get<double>(a), std::get<double>(b));
}

}  // namespace

Answer compute_on_host(const Expr& expr, std::span<const PolymorphicValue> operands, bool is_for_size) {
  const DataType result = expr.output(0)->dtype();
  if (isNarrowFloat(result) || result == DataType::UInt64) return std::nullopt;
  const Answer answer =
      expr.kind() == OpKind::Cast ? operands[0] : apply(op_named(expr.opName()), operands, is_for_size);
  return answer ? Answer(convertValue(*answer, result)) : std::nullopt;
}

}  // namespace nvfuser
