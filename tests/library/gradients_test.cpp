// The executors have no backward pass, so a gradient that would need one is an error, and every other is whole.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/randn.h>
#include <fusion.h>
#include <ops/all_ops.h>
#include <runtime/fusion_executor_cache.h>

#undef CHECK  // torch has one too
#include "../cpp/harness.h"

namespace nvfuser {
namespace {

constexpr const char* kNoBackward = "no backward pass";

at::Tensor sample(at::IntArrayRef sizes = {8}) { return at::randn(sizes, at::hasCUDA() ? at::kCUDA : at::kCPU); }
at::Tensor parameter(at::IntArrayRef sizes = {8}) { return sample(sizes).requires_grad_(); }

/// What the body adds to a fusion of two vectors.
std::unique_ptr<Fusion> define(const std::function<void(Fusion&, TensorView*, TensorView*)>& body) {
  auto fusion = std::make_unique<Fusion>();
  const FusionGuard guard(fusion.get());
  TensorView* x = TensorViewBuilder().ndims(1).build();
  TensorView* y = TensorViewBuilder().ndims(1).build();
  fusion->addInput(x);
  fusion->addInput(y);
  body(*fusion, x, y);
  return fusion;
}

/// It subtracts the second input from the first, in place.
const FusionExecutorCache& step() {
  static const FusionExecutorCache cache(define([](Fusion& fusion, TensorView* x, TensorView* y) {
    fusion.aliasOutputToInput(sub(x, y), x, AllocationType::ReuseBuffer);
  }));
  return cache;
}

std::string thrown_by(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

/// Autograd runs only the nodes that lead to `leaf`, so this also shows that the error is on the way there.
std::string backward_error(const at::Tensor& value, const at::Tensor& leaf) {
  return thrown_by([&] { (value.sum() + leaf.sum()).backward({}, true, false, at::TensorList(leaf)); });
}

TEST(a_loss_through_a_result_gets_an_error_and_any_other_its_gradient) {
  const FusionExecutorCache cache(define([](Fusion& fusion, TensorView* x, TensorView* y) {
    TensorView* negated = neg(x);
    TensorView* mask = castOp(DataType::Float, gt(x, y));
    for (TensorView* output : {negated, negated, broadcast(x, {true, false}), mask, neg(y), x})
      fusion.addOutput(output);
  }));
  const at::Tensor x = parameter();
  const at::Tensor y = sample();
  const OutputTensors results = cache.runFusionWithInputs({x, y});
  CHECK(results[0].is_same(results[1]) && results[0].equal(x.neg()) && results[5].is_same(x));
  CHECK(!results[3].requires_grad() && !results[4].requires_grad());
  ((results[3] + results[4]) * results[5]).sum().backward();
  CHECK(x.grad().equal((x > y).to(at::kFloat) - y));
  CHECK_CONTAINS(backward_error(results[0], x), kNoBackward);
  CHECK_CONTAINS(backward_error(results[2], x), kNoBackward);

  const c10::NoGradGuard no_grad;
  CHECK(!cache.runFusionWithInputs({x, y})[0].requires_grad());
}

TEST(a_written_input_loses_its_old_history) {
  for (const bool is_view : {false, true}) {
    const at::Tensor x = parameter();
    const at::Tensor hidden = x * 2;
    step().runFusionWithInputs({is_view ? hidden.slice(0, 2, 6) : hidden, sample({is_view ? 4 : 8})});
    CHECK_CONTAINS(backward_error(hidden, x), kNoBackward);
  }
}

TEST(a_buffer_written_from_a_parameter_needs_its_gradient) {
  const at::Tensor buffer = sample();
  const at::Tensor x = parameter();
  step().runFusionWithInputs({buffer, x});
  CHECK_CONTAINS(backward_error(buffer, x), kNoBackward);
  // A view that `unbind` made cannot tell its history once its base has been written.
  const at::Tensor rows = parameter({2, 8}) * 2;
  step().runFusionWithInputs({rows[0], rows.unbind()[1]});
  CHECK_CONTAINS(thrown_by([&] { rows.sum().backward(); }), kNoBackward);
}

TEST(a_long_history_of_writes_is_freed_without_recursion) {
  const at::Tensor buffer = sample({0});
  const at::Tensor x = parameter({0});
  for (int call = 0; call < 100'000; ++call) step().runFusionWithInputs({buffer, x});
  CHECK(buffer.requires_grad());
}

TEST(an_optimiser_may_write_a_parameter_that_was_saved_and_backward_then_says_so) {
  const at::Tensor weight = parameter();
  const at::Tensor gradient = sample();
  const at::Tensor expected = weight.detach() - gradient;
  const at::Tensor loss = (weight * weight).sum();
  step().runFusionWithInputs({weight, gradient});
  CHECK(weight.is_leaf() && weight.equal(expected));
  CHECK_CONTAINS(thrown_by([&] { loss.backward(); }), "modified by an inplace operation");
}

TEST(a_write_that_autograd_cannot_record_is_refused_before_it_is_made) {
  const auto made_for_inference = [] {
    const c10::InferenceMode mode;
    return sample();
  };
  const std::pair<at::Tensor, const char*> targets[] = {{parameter(), "input 0 is a leaf that requires grad"},
                                                        {parameter({2, 8})[0], "input 0 is a leaf that requires grad"},
                                                        {made_for_inference(), "input 0 is an inference tensor"},
                                                        {(parameter({2, 8}) * 2).unbind()[0], "multiple views"}};
  for (const auto& target : targets) {
    const at::Tensor before = target.first.detach().clone();
    CHECK_CONTAINS(thrown_by([&] { step().runFusionWithInputs({target.first, parameter()}); }), target.second);
    CHECK(target.first.detach().equal(before));
  }
}

TEST(given_outputs_are_written_as_inputs_are) {
  KernelExecutor executor;
  executor.compile(define([](Fusion& fusion, TensorView* x, TensorView* y) { fusion.addOutput(add(x, y)); }).get());
  const at::Tensor x = parameter();
  // The kernel writes the first itself, and the second is copied.
  for (const at::Tensor& given : {sample(), sample({8, 2}).select(1, 0)}) {
    CHECK(executor.run({x, sample()}, {given})[0].is_same(given));
    CHECK_CONTAINS(backward_error(given, x), kNoBackward);
  }
  const at::Tensor hidden = x * 2;
  executor.run({sample(), sample()}, {hidden});
  CHECK_CONTAINS(backward_error(hidden, x), kNoBackward);
  CHECK_ERROR(executor.run({x, sample()}, {parameter()}), "output 0 is a leaf that requires grad");
}

TEST(a_write_moves_the_version_in_every_mode) {
  KernelExecutor executor;
  executor.compile(define([](Fusion& fusion, TensorView* x, TensorView* y) { fusion.addOutput(add(x, y)); }).get());
  const at::Tensor base = sample({8, 2});
  const at::Tensor column = base.select(1, 0);
  const at::Tensor x = sample();
  const auto check = [&] {
    const int64_t first = base._version();
    step().runFusionWithInputs({column, x});
    const int64_t second = base._version();
    executor.run({x, x}, {column});
    CHECK(first < second && second < base._version());
  };
  check();
  {
    const c10::InferenceMode mode;
    check();
  }
  const at::AutoDispatchBelowADInplaceOrView as_in_a_custom_op;
  check();
}

TEST(running_statistics_get_no_history) {
  const FusionExecutorCache cache(define([](Fusion& fusion, TensorView* mean, TensorView* variance) {
    TensorView* x = TensorViewBuilder().ndims(2).build();
    fusion.addInput(x);
    Val* small = IrBuilder::create<Val>(0.1);
    fusion.addOutput(batch_norm(x, nullptr, nullptr, mean, variance, true, small, small).output);
  }));
  const at::Tensor mean = sample();
  const at::Tensor x = parameter({4, 8});
  CHECK_CONTAINS(backward_error(cache.runFusionWithInputs({mean, sample().abs(), x})[0], x), kNoBackward);
  CHECK(!mean.requires_grad());
}

TEST(a_forward_mode_tangent_is_refused) {
  const uint64_t level = torch::autograd::ForwardADLevel::get_next_idx();
  const at::Tensor dual = at::_make_dual(sample(), sample(), static_cast<int64_t>(level));
  const std::string error = testing::error_of([&] { step().runFusionWithInputs({sample(), dual}); });
  torch::autograd::ForwardADLevel::release_idx(level);
  CHECK_CONTAINS(error, "input 1 has a forward-mode tangent");
}

TEST(the_wrong_arguments_are_still_the_executors_to_refuse) {
  CHECK_ERROR(step().runFusionWithInputs({parameter()}), "expected 2 inputs, but got 1");
  CHECK_ERROR(step().runFusionWithInputs({1.0, parameter()}), "input 0: expected a tensor");
  CHECK_ERROR(step().runFusionWithInputs({at::Tensor(), parameter()}), "undefined");
}

}  // namespace
}  // namespace nvfuser
