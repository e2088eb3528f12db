// Nodes are numbered as they are made, and compilers evaluate a call's arguments in different orders. So no call here
// has two arguments that make nodes.

#include "ops/normalization.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "ops/alias.h"
#include "ops/arith.h"
#include "ops/building.h"
#include "ops/updates.h"

namespace nvfuser {
namespace {

using Axes = std::vector<int64_t>;

TensorView* cast_to(DataType dtype, TensorView* x) { return maybeCastOp(dtype, x)->as<TensorView>(); }
TensorView* widened(TensorView* x) { return cast_to(computeType(x->dtype()), x); }
TensorView* inexact(TensorView* x) { return kindOf(x->dtype()) < TypeKind::Floating ? castOp(DataType::Float, x) : x; }

void require_floating(std::string_view op, TensorView* x) {
  require_values(op, {x});
  NVF_REQUIRE(kindOf(x->dtype()) == TypeKind::Floating, "{}: expected a floating dtype, but got {}", op, x->dtype());
}

/// Keeps their order. As in torch, a tensor of rank 0 answers to 0 and -1.
Axes wrapped_axes(std::string_view op, const Axes& given, int64_t rank) {
  Axes axes;
  for (const int64_t axis : given)
    axes.push_back(rank == 0 && (axis == 0 || axis == -1) ? 0 : wrapAxis(op, axis, rank));
  NVF_REQUIRE(!axes.empty() || rank == 0, "{}: expected at least one axis to reduce, but got none", op);
  NVF_REQUIRE(std::set(axes.begin(), axes.end()).size() == axes.size(), "{}: an axis is given twice in {}", op, given);
  return axes;
}

Val* product_of_sizes(TensorView* x, const Axes& axes) {
  if (x->rank() == 0) return literal(1);
  std::vector<Val*> sizes;
  for (const int64_t axis : axes) sizes.push_back(size(x, axis));
  return std::accumulate(sizes.begin() + 1, sizes.end(), sizes[0], [](Val* a, Val* b) { return mul(a, b); });
}

TensorView* average(TensorView* x, const Axes& axes, bool keep_dim) {
  TensorView* total = sum(x, axes, keep_dim);
  return div(total, product_of_sizes(x, axes));
}

/// Each has the rank of the operand.
struct Moments {
  TensorView* mean;
  TensorView* deviation;
  TensorView* sum_of_squares;
};

Moments moments(TensorView* x, const Axes& axes) {
  TensorView* centre = centre_of(x, axes, true);
  TensorView* deviation = sub(x, centre);
  TensorView* distance = kindOf(x->dtype()) == TypeKind::Complex ? abs(deviation) : deviation;
  return {centre, deviation, sum(mul(distance, distance), axes, true)};
}

/// Subtracts the maximum along an axis, so that no exponential overflows.
std::pair<TensorView*, Axes> below_maximum(std::string_view op, TensorView* x, int64_t axis) {
  require_floating(op, x);
  const Axes axes = wrapped_axes(op, {axis}, x->rank());
  TensorView* wide = widened(x);
  return {sub(wide, max(wide, axes, true)), axes};
}

/// Returns `x` widened, and the axes that `shape` names.
std::pair<TensorView*, Axes> trailing_axes(std::string_view op, TensorView* x, const std::vector<Val*>& shape,
                                           std::initializer_list<TensorView*> parameters) {
  require_floating(op, x);
  const int64_t count = std::ssize(shape);
  NVF_REQUIRE(0 < count && count <= x->rank(), "{}: normalized_shape must have 1 to {} sizes, but got {}", op,
              x->rank(), count);
  for (const TensorView* parameter : parameters) {
    NVF_REQUIRE(!parameter || parameter->rank() == count, "{}: expected parameters of rank {}, but got rank {}", op,
                count, parameter->rank());
  }
  const auto number = [](const Val* constant) {
    return std::get<double>(convertValue(*constant->value(), DataType::Double));
  };
  Axes axes;
  for (const Val* given : shape) {
    const int64_t axis = axes.emplace_back(x->rank() - count + std::ssize(axes));
    require_scalar(op, "normalized_shape", given);
    if (given->isConst() && number(given) == -1) continue;
    const Val* actual = size(x, axis);
    NVF_REQUIRE(!given->isConst() || !actual->isConst() || number(given) == number(actual),
                "{}: normalized_shape and axis {} must be equal, but got {} and {}", op, axis, given->toString(),
                actual->toString());
  }
  // Expanding to the sizes that it must have already checks them at run time.
  return {widened(expand(x, joined(std::vector(axes[0], literal(-1)), shape))), axes};
}

TensorView* inverse_root(TensorView* variance, Val* eps) { return rsqrt(add(variance, eps)); }

TensorView* affine(TensorView* x, TensorView* weight, TensorView* bias, DataType dtype) {
  if (weight) x = mul(x, weight);
  return cast_to(dtype, bias ? add(x, bias) : x);
}

/// Moves a running statistic towards the batch's, unless the batch is empty.
void track(std::string_view name, TensorView* running, TensorView* observed, Val* count, Val* momentum) {
  if (!running) return;
  TensorView* input = input_behind(running);
  NVF_REQUIRE(input, "batch_norm: training updates {}, so it must be an input of the fusion", name);
  TensorView* old = latest_value(input);
  TensorView* old_as_given = cast_to(running->dtype(), old);
  TensorView* kept = mul(old_as_given, sub(literal(1), momentum));
  TensorView* moved = cast_to(input->dtype(), add(mul(observed, momentum), kept));
  update_input(where(gt(count, literal(0)), moved, old), input);
}

}  // namespace

TensorView* mean(TensorView* x, const Axes& axes, bool keep_dim, DataType dtype) {
  require_values("mean", {x});
  NVF_REQUIRE(dtype == DataType::Null || kindOf(dtype) >= TypeKind::Floating, "mean: {} cannot hold a mean", dtype);
  const Axes wrapped = wrapped_axes("mean", axes, x->rank());
  x = inexact(dtype == DataType::Null ? x : cast_to(dtype, x));
  return cast_to(x->dtype(), average(widened(x), wrapped, keep_dim));
}

WelfordResult Welford(TensorView* x, const Axes& given_axes) {
  require_values("welford", {x});
  const Axes axes = wrapped_axes("welford", given_axes, x->rank());
  x = inexact(x);
  const Moments found = moments(widened(x), axes);
  TensorView* avg = cast_to(x->dtype(), squeeze(found.mean, axes));
  TensorView* var_sum = cast_to(realType(x->dtype()), squeeze(found.sum_of_squares, axes));
  const std::vector<Val*> sizes = shape(avg);
  return {avg, var_sum, full(sizes, product_of_sizes(x, axes), DataType::Int)};
}

TensorView* softmax(TensorView* x, int64_t axis) {
  const auto [shifted, axes] = below_maximum("softmax", x, axis);
  TensorView* power = exp(shifted);
  return cast_to(x->dtype(), mul(power, reciprocal(sum(power, axes, true))));
}

TensorView* log_softmax(TensorView* x, int64_t axis) {
  const auto [shifted, axes] = below_maximum("log_softmax", x, axis);
  return cast_to(x->dtype(), sub(shifted, log(sum(exp(shifted), axes, true))));
}

NormalizedShape::NormalizedShape(const std::vector<int64_t>& numbers) {
  for (const int64_t number : numbers) sizes.push_back(literal(number));
}

ForwardNormResult layer_norm(TensorView* x, const NormalizedShape& norm_shape, TensorView* weight, TensorView* bias,
                             Val* eps) {
  const auto [wide, axes] = trailing_axes("layer_norm", x, norm_shape.sizes, {weight, bias});
  if (eps) require_scalar("layer_norm", "eps", eps);
  const Moments found = moments(wide, axes);
  TensorView* variance = div(found.sum_of_squares, product_of_sizes(wide, axes));
  TensorView* invstd = inverse_root(variance, eps ? eps : IrBuilder::create<Val>(1e-5));
  return {affine(mul(found.deviation, invstd), weight, bias, x->dtype()), found.mean, invstd};
}

ForwardRMSNormResult rms_norm(TensorView* x, const NormalizedShape& norm_shape, TensorView* weight, Val* eps) {
  const auto [wide, axes] = trailing_axes("rms_norm", x, norm_shape.sizes, {weight});
  if (eps) require_scalar("rms_norm", "eps", eps);
  const double machine_epsilon = wide->dtype() == DataType::Double ? std::numeric_limits<double>::epsilon()
                                                                   : std::numeric_limits<float>::epsilon();
  TensorView* mean_square = average(mul(wide, wide), axes, true);
  TensorView* invstd = inverse_root(mean_square, eps ? eps : IrBuilder::create<Val>(machine_epsilon));
  return {affine(mul(wide, invstd), weight, nullptr, x->dtype()), invstd};
}

ForwardNormResult batch_norm(TensorView* x, TensorView* weight, TensorView* bias, TensorView* running_mean,
                             TensorView* running_var, bool training, Val* momentum, Val* eps, bool channels_last) {
  constexpr std::string_view op = "batch_norm";
  require_floating(op, x);
  require_scalar(op, "momentum", momentum);
  require_scalar(op, "eps", eps);
  NVF_REQUIRE(x->rank() >= 2, "{}: expected a tensor of rank 2 or more, but got rank {}", op, x->rank());
  NVF_REQUIRE(!running_mean == !running_var, "{}: expected both running_mean and running_var, or neither", op);
  std::vector<bool> is_reduced(x->rank(), true);
  is_reduced[channels_last ? x->rank() - 1 : 1] = false;
  Axes axes;
  for (int64_t axis = 0; axis < x->rank(); ++axis) {
    if (is_reduced[axis]) axes.push_back(axis);
  }

  TensorView* wide = widened(x);
  const auto along_channels = [&](TensorView* each) -> TensorView* {
    if (!each) return nullptr;
    NVF_REQUIRE(each->rank() == 1, "{}: expected parameters and statistics of rank 1, but got rank {}", op,
                each->rank());
    return broadcast(cast_to(wide->dtype(), each), is_reduced);
  };
  weight = along_channels(weight);
  bias = along_channels(bias);
  TensorView* old_mean = along_channels(running_mean);
  TensorView* old_var = along_channels(running_var);

  Moments found{};
  TensorView* invstd = nullptr;
  if (training || !old_mean) {
    found = moments(wide, axes);
    Val* count = product_of_sizes(wide, axes);
    invstd = inverse_root(div(found.sum_of_squares, count), eps);
    TensorView* unbiased = div(found.sum_of_squares, sub(count, literal(1)));
    track("running_mean", running_mean, squeeze(found.mean, axes), count, momentum);
    track("running_var", running_var, squeeze(unbiased, axes), count, momentum);
  } else {
    found.mean = set(old_mean);
    found.deviation = sub(wide, found.mean);
    invstd = inverse_root(old_var, eps);
  }
  return {affine(mul(found.deviation, invstd), weight, bias, x->dtype()), squeeze(found.mean, axes),
          squeeze(invstd, axes)};
}

}  // namespace nvfuser
