#pragma once

#include <string_view>
#include <type_traits>

#include "ir/fusion_guard.h"
#include "ops/factories.h"
#include "ops/random.h"

namespace nvfuser {

/// Applies a row of the op table, with promotion and broadcasting. Scalars alone give a scalar.
Val* elementwise(std::string_view name, const std::vector<Val*>& operands);

/// It is TensorView* if any of the operands is one, and otherwise Val*.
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
/// Returns `value` itself if it has that type already.
Val* maybeCastOp(DataType dtype, Val* value);

/// a + b * c * s.
Val* addcmul(Val* a, Val* b, Val* c, Val* s);
/// a + b * s, and a - b * s.
Val* add_alpha(Val* a, Val* b, Val* s);
Val* sub_alpha(Val* a, Val* b, Val* s);
/// The result has the dtype of `x`. Either bound may be null, and NaN propagates.
Val* clamp(Val* x, Val* low, Val* high);
/// `value` where x <= bound, and elsewhere `x`, in its dtype.
Val* threshold(Val* x, Val* bound, Val* value);

template <class A, class B, class C>
ResultOf<A, B, C> addcmul(A* a, B* b, C* c, Val* s) {
  return static_cast<ResultOf<A, B, C>>(addcmul(static_cast<Val*>(a), static_cast<Val*>(b), static_cast<Val*>(c), s));
}
template <class A, class B>
ResultOf<A, B> add_alpha(A* a, B* b, Val* s) {
  return static_cast<ResultOf<A, B>>(add_alpha(static_cast<Val*>(a), static_cast<Val*>(b), s));
}
template <class A, class B>
ResultOf<A, B> sub_alpha(A* a, B* b, Val* s) {
  return static_cast<ResultOf<A, B>>(sub_alpha(static_cast<Val*>(a), static_cast<Val*>(b), s));
}
inline TensorView* clamp(TensorView* x, Val* low, Val* high) {
  return clamp(static_cast<Val*>(x), low, high)->as<TensorView>();
}
inline TensorView* threshold(TensorView* x, Val* bound, Val* value) {
  return threshold(static_cast<Val*>(x), bound, value)->as<TensorView>();
}

/// Applies a row of the table of reductions. For `sum` and `prod`, Bool and integers give Int, and an explicit `dtype`
/// casts the operand first.
TensorView* reduction(std::string_view name, TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                      DataType dtype = DataType::Null);
/// The inclusive scan of such a row, such as `cumsum`. It keeps the dtype.
TensorView* scan(std::string_view name, TensorView* x, int64_t axis);

#define NVF_REDUCTION(name, scan_name, ...)                                                       \
  inline TensorView* name(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false, \
                          DataType dtype = DataType::Null) {                                      \
    return reduction(#name, x, axes, keep_dim, dtype);                                            \
  }                                                                                               \
  inline TensorView* scan_name(TensorView* x, int64_t axis) { return scan(#scan_name, x, axis); }
#include "ops/reductions.def"
#undef NVF_REDUCTION

/// The mean that a variance is taken about, of a floating or complex tensor. Unlike a sum over a count, it is exact
/// where the elements are all equal, however large they are.
TensorView* centre_of(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false);

struct VarMeanResult {
  TensorView* var;
  TensorView* mean;
};

/// The variance divides by max(N - correction, 0).
VarMeanResult variance_mean(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim = false);
TensorView* variance(TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim = false);

}  // namespace nvfuser
