#include "graph/size_operands.h"

#include <ranges>

namespace nvfuser {

std::span<Val* const> size_operands(const Expr& expr) {
  const std::span<Val* const> inputs = expr.inputs();
  switch (expr.kind()) {
    case OpKind::Iota:
      return inputs;
    case OpKind::Expand:
    case OpKind::Reshape:
    case OpKind::Slice:
    case OpKind::Select:
    case OpKind::Full:
      return inputs.subspan(1);
    case OpKind::Pad:
    case OpKind::Random:
      return inputs.subspan(2);
    case OpKind::Library:
      return inputs.subspan(expr.attribute(0));
    default:
      return {};
  }
}

std::unordered_set<const Val*> values_deciding_shapes(const std::vector<Expr*>& exprs, std::span<Val* const> also) {
  std::unordered_set<const Val*> deciding(also.begin(), also.end());
  for (const Expr* expr : exprs | std::views::reverse) {
    const std::span<Val* const> operands = deciding.contains(expr->output(0)) && expr->kind() != OpKind::Size
                                               ? std::span<Val* const>(expr->inputs())
                                               : size_operands(*expr);
    deciding.insert(operands.begin(), operands.end());
  }
  return deciding;
}

std::vector<bool> decides_shapes(const Fusion& fusion, std::span<Val* const> also) {
  const std::unordered_set<const Val*> deciding = values_deciding_shapes(fusion.exprs(), also);
  std::vector<bool> flags;
  for (const Val* input : fusion.inputs()) flags.push_back(deciding.contains(input));
  return flags;
}

}  // namespace nvfuser
