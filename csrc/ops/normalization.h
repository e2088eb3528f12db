#pragma once

// Means, softmax and the norms, made of other ops. Narrow floats are computed as Float and rounded once.

#include <initializer_list>
#include <utility>

#include "ir/fusion_guard.h"

namespace nvfuser {

/// Bool and integers give Float. An explicit `dtype` casts the operand first.
TensorView* mean(TensorView* x, const std::vector<int64_t>& axes, bool keep_dim = false,
                 DataType dtype = DataType::Null);

struct WelfordResult {
  TensorView* avg;
  /// The sum of squared deviations from `avg`.
  TensorView* var_sum;
  /// The number of elements, as Int.
  TensorView* n;
};

WelfordResult Welford(TensorView* x, const std::vector<int64_t>& axes);

TensorView* softmax(TensorView* x, int64_t axis);
TensorView* log_softmax(TensorView* x, int64_t axis);

/// The sizes of the last axes, over which a norm is taken, as numbers or as scalars. A size of -1 matches any.
struct NormalizedShape {
  NormalizedShape(std::vector<Val*> scalars) : sizes(std::move(scalars)) {}
  NormalizedShape(const std::vector<int64_t>& numbers);
  NormalizedShape(std::initializer_list<int64_t> numbers) : NormalizedShape(std::vector<int64_t>(numbers)) {}

  std::vector<Val*> sizes;
};

/// The statistics are in the type that the norm is computed in.
struct ForwardNormResult {
  TensorView* output;
  TensorView* mean;
  TensorView* invstd;
};

struct ForwardRMSNormResult {
  TensorView* output;
  TensorView* invstd;
};

/// The statistics keep the rank of `x`. `weight` and `bias` may be null, and a null `eps` is 1e-5.
ForwardNormResult layer_norm(TensorView* x, const NormalizedShape& norm_shape, TensorView* weight = nullptr,
                             TensorView* bias = nullptr, Val* eps = nullptr);
/// It is like layer_norm, but a null `eps` is the machine epsilon of the type that the norm is computed in.
ForwardRMSNormResult rms_norm(TensorView* x, const NormalizedShape& norm_shape, TensorView* weight = nullptr,
                              Val* eps = nullptr);

/// Normalises each channel, which is axis 1 or the last. All tensors but `x` have rank 1, and may be null.
/// Training uses the batch's statistics, and updates the running ones in place, so those must be inputs or casts of
/// inputs. Otherwise the running ones are used, if there are any.
ForwardNormResult batch_norm(TensorView* x, TensorView* weight, TensorView* bias, TensorView* running_mean,
                             TensorView* running_var, bool training, Val* momentum, Val* eps,
                             bool channels_last = false);

}  // namespace nvfuser
