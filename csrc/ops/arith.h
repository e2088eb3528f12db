#pragma once

#include <string_view>
#include <type_traits>

#include "ir/fusion_guard.h"

namespace nvfuser {

/// Applies a row of the op table, with promotion and broadcasting. Scalars alone give a scalar.
Val* elementwise(std::string_view name, const std::vector<Val*>& operands);

/// TensorView* if any of the operands is one, else Val*.
template <class... Operands>
using ResultOf = std::conditional_t<(std::is_same_v<Operands, TensorView> || ...), TensorView, Val>*;

#define NVF_OP(name, arity, ...)                                                         \
  template <class... Operands, class = std::enable_if_t<sizeof...(Operands) == (arity)>> \
  ResultOf<Operands...> name(Operands*... operands) {                                    \
    return static_cast<ResultOf<Operands...>>(elementwise(#name, {operands...}));        \
  }
#include "ops/elementwise.def"
#undef NVF_OP

Val* castOp(DataType dtype, Val* value);
inline TensorView* castOp(DataType dtype, TensorView* value) {
  return castOp(dtype, static_cast<Val*>(value))->as<TensorView>();
}
/// `value` itself if it has that type already.
Val* maybeCastOp(DataType dtype, Val* value);

/// Bool and integers give Int. An explicit `dtype` casts the operand first.
TensorView* sum(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                DataType dtype = DataType::Null);
TensorView* prod(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                 DataType dtype = DataType::Null);
TensorView* max(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                DataType dtype = DataType::Null);
TensorView* min(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                DataType dtype = DataType::Null);

/// An inclusive cumsum, cumprod, cummax or cummin, which keeps the dtype.
TensorView* scan(std::string_view name, TensorView* x, int64_t axis);

struct VarMeanResult {
  TensorView* var;
  TensorView* mean;
};

/// The variance divides by max(N - correction, 0).
VarMeanResult variance_mean(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim = false);
TensorView* variance(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim = false);

}  // namespace nvfuser
