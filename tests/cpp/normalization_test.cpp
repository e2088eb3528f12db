#include <cmath>

#include "driver/described_arguments.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "ops/all_ops.h"

namespace nvfuser::testing {
namespace {

Val* number(double value) { return IrBuilder::create<Val>(value); }
bool is_near(double actual, double expected) { return std::abs(actual - expected) < 1e-5; }

TEST(softmax_and_the_row_norms_give_their_results_and_statistics) {
  FusionFixture f;
  TensorView* x = f.input({2, 3});
  const ForwardNormResult layer = layer_norm(x, {3}, nullptr, nullptr, number(1));
  const ForwardRMSNormResult rms = rms_norm(x, std::vector{size(x, 1)});
  const WelfordResult welford = Welford(x, {-1});
  const double mass = 1 + std::exp(-1.0) + std::exp(-2.0);
  // The last row is 3, 4, 5. Each result is paired with its last element.
  const std::vector<std::pair<TensorView*, double>> expected = {{softmax(x, -1), 1 / mass},
                                                                {log_softmax(x, 1), -std::log(mass)},
                                                                {mean(x, {0}), 3.5},
                                                                {welford.avg, 4},
                                                                {welford.var_sum, 2},
                                                                {layer.output, std::sqrt(0.6)},
                                                                {layer.mean, 4},
                                                                {layer.invstd, std::sqrt(0.6)},
                                                                {rms.output, 5 * std::sqrt(0.06)},
                                                                {rms.invstd, std::sqrt(0.06)}};
  for (const auto& [result, last] : expected) f.fusion.addOutput(result);
  FloatHost host;
  const KernelArgumentHolder given{host.counting({2, 3})};
  const auto outputs = Executor(f.fusion, {}).execute(DescribedArguments(given).values(), emulator::device(), host);
  for (size_t i = 0; i < expected.size(); ++i) {
    const FloatHost::Tensor& output = FloatHost::tensor(outputs[i].handle.get());
    CHECK_THAT(is_near(output.data[product(output.sizes) - 1], expected[i].second), "result " + std::to_string(i));
  }
}

TEST(batch_norms_update_shared_statistics_one_after_the_other) {
  FusionFixture f;
  const auto train = [](const std::vector<Val*>& inputs) {
    const auto at = [&](size_t i) { return inputs[i]->as<TensorView>(); };
    return batch_norm(at(0), nullptr, nullptr, at(1), at(2), true, number(0.5), number(0)).output;
  };
  for (const Shape& sizes : {Shape{2, 3}, Shape{3}, Shape{3}}) f.input(sizes);
  train(f.fusion.inputs());
  Fusion copy = f.fusion;
  const FusionGuard guard(&copy);
  copy.addOutput(train(copy.inputs()));

  FloatHost host;
  const KernelArgumentHolder given{host.counting({2, 3}), host.counting({3}), host.counting({3})};
  const auto outputs = Executor(copy, {}).execute(DescribedArguments(given).values(), emulator::device(), host);
  // The last channel holds 2 and 5, and both its statistics start at 2.
  CHECK(outputs.size() == 1 && is_near(FloatHost::tensor(outputs[0].handle.get()).data[5], 1));
  CHECK(is_near(FloatHost::tensor(given[1].handle()).data[2], 0.25 * 2 + 0.75 * 3.5));
  CHECK(is_near(FloatHost::tensor(given[2].handle()).data[2], 0.25 * 2 + 0.75 * 4.5));
}

TEST(norms_refuse_bad_operands_by_name) {
  FusionFixture f;
  TensorView* x = f.declared_input({2, 3});
  TensorView* row = f.declared_input({3});
  CHECK_ERROR(softmax(nullptr, 0), "softmax: ");
  CHECK_ERROR(layer_norm(x, {2}), "layer_norm: normalized_shape and axis 1 must be equal, but got 2 and 3");
  CHECK_ERROR(rms_norm(x, {3}, nullptr, row), "rms_norm: eps must be a scalar");
  CHECK_ERROR(batch_norm(x, nullptr, nullptr, nullptr, nullptr, true, nullptr, number(0)), "batch_norm: ");
  f.fusion.aliasOutputToInput(neg(row), row, AllocationType::ReuseBuffer);
  CHECK_ERROR(batch_norm(x, nullptr, nullptr, row, row, true, number(0.5), number(0)), "is written in place already");
}

}  // namespace
}  // namespace nvfuser::testing
