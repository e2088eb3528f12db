#include "ir/nodes.h"

#include "ir/fusion.h"
#include "support/require.h"

namespace nvfuser {
namespace {

std::string listed(const std::vector<Val*>& vals) {
  std::string text;
  for (const Val* val : vals) text += (text.empty() ? "" : ", ") + val->toString();
  return text;
}

}  // namespace

Val::Val(DataType dtype) : dtype_(unpackedType(typeInfo(dtype).type)) {}

Val::Val(const PolymorphicValue& value, DataType dtype)
    : dtype_(dtype == DataType::Null ? widestType(kindOf(value)) : unpackedType(dtype)),
      value_(convertValue(value, dtype_)) {}

bool Val::isScalar() const { return !isA<TensorView>() && !isA<IterDomain>(); }

std::optional<int64_t> Val::constantInt() const {
  if (!value_ || kindOf(*value_) != TypeKind::Integer) return std::nullopt;
  return std::get<int64_t>(*value_);
}

std::string Val::toString() const { return value_ ? nvfuser::toString(*value_) : fmt::format("s{}", name()); }

void Val::relink(const IrCloner& cloner) {
  definition_ = cloner.clone(definition_);
  uses_ = cloner.clone(uses_);
}

Expr::Expr(OpKind kind, std::string op_name, std::vector<Val*> inputs, std::vector<Val*> outputs,
           std::vector<int64_t> attributes)
    : kind_(kind),
      op_name_(std::move(op_name)),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      attributes_(std::move(attributes)) {}

std::string Expr::toString() const {
  if (op_name_ == "set" && !attributes_.empty()) {
    const bool is_tma = attributes_[0] == static_cast<int64_t>(LoadStoreOpType::CpAsyncBulkTensorTile);
    return fmt::format("{} = set({}, {})", listed(outputs_), listed(inputs_), is_tma ? "tma" : "load_matrix");
  }
  return fmt::format("{} = {}({}{})", listed(outputs_), op_name_, listed(inputs_),
                     attributes_.empty() ? "" : fmt::format(", {}", attributes_));
}

void Expr::relink(const IrCloner& cloner) {
  inputs_ = cloner.clone(inputs_);
  outputs_ = cloner.clone(outputs_);
}

}  // namespace nvfuser
