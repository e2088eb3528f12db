#include "ops/promotion.h"

#include <array>

#include "ir/tensor_view.h"

namespace nvfuser {
namespace {

DataType complex_of(DataType real) {
  return real == DataType::Double ? DataType::ComplexDouble : DataType::ComplexFloat;
}

DataType promote_across_tiers(DataType higher, DataType lower) {
  if (higher == DataType::Null) return lower;
  if (lower == DataType::Null || kindOf(lower) <= kindOf(higher)) return higher;
  return kindOf(higher) == TypeKind::Floating ? complex_of(higher) : lower;
}

}  // namespace

DataType promoteType(DataType a, DataType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);  // DataType is listed by kind, then by width
  if (kindOf(b) == TypeKind::Complex) return a == DataType::Double ? DataType::ComplexDouble : b;
  if (a == DataType::Byte && b == DataType::Char) return DataType::Short;
  return isNarrowFloat(a) && isNarrowFloat(b) ? DataType::Float : b;
}

DataType promoteOperands(const std::vector<Val*>& operands) {
  std::array tiers = {DataType::Null, DataType::Null, DataType::Null};
  for (const Val* operand : operands) {
    const auto* tensor = dynamic_cast<const TensorView*>(operand);
    DataType& tier = tiers[tensor ? tensor->rank() == 0 : 2];
    tier = tier == DataType::Null ? operand->dtype() : promoteType(tier, operand->dtype());
  }
  return promote_across_tiers(tiers[0], promote_across_tiers(tiers[1], tiers[2]));
}

}  // namespace nvfuser
