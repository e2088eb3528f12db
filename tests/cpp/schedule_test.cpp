// Fusions scheduled by hand, run on the emulator with no torch.

#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "schedule/inlining.h"
#include "schedule/propagation.h"

namespace nvfuser::testing {
namespace {

/// Row sums of small integers, which are exact in any order.
struct RowSums : FusionFixture {
  RowSums(int64_t rows, int64_t columns) : data(rows * columns), expected(rows) {
    for (int64_t i = 0; i < rows * columns; ++i) expected[i / columns] += data[i] = static_cast<float>(i * i % 31);
    total = sum(input({rows, columns}, data.data()), {1});
    fusion.addOutput(total);
  }

  /// Checks the result, and returns the one kernel that gave it.
  Program::Kernel run(bool auto_schedule = false) const {
    FloatHost host;
    Executor executor(fusion, {.auto_schedule = auto_schedule});
    const std::vector<HostTensor> outputs = executor.execute(arguments, emulator::device(), host);
    for (size_t row = 0; row < expected.size(); ++row)
      CHECK_EQ(static_cast<float*>(outputs[0].data)[row], expected[row]);
    CHECK(executor.last_program()->kernels.size() == 1);
    return executor.last_program()->kernels[0];
  }

  /// A block for each row, in which each thread sums a share of the columns first.
  void schedule(int64_t threads) const {
    TensorView* partial = total->split(1, threads)->rFactor({1});
    for (TensorView* tensor : {partial, total}) {
      tensor->axis(0)->parallelize(ParallelType::BIDx);
      tensor->axis(-1)->parallelize(ParallelType::TIDx);
    }
  }

  std::vector<float> data;
  std::vector<float> expected;
  TensorView* total;
};

TEST(a_reduction_runs_as_it_was_scheduled) {
  for (const int64_t columns : {5, 128, 1000}) {
    const RowSums sums(7, columns);
    sums.schedule(128);
    const kir::LaunchShape launch = sums.run().printed.launch;
    CHECK_EQ(launch.grid[0], 7);
    CHECK_EQ(launch.threads, 128);
  }
}

TEST(a_schedule_may_use_any_number_of_threads) {
  const RowSums sums(3, 1000);
  sums.schedule(48);
  sums.run();
}

TEST(an_empty_schedule_is_serial) { RowSums(3, 50).run(); }

TEST(sizes_with_the_same_facts_share_a_kernel) {
  const auto kernel_for = [](int64_t rows) { return RowSums(rows, 256).run(/*auto_schedule=*/true).compiled; };
  CHECK(kernel_for(101) == kernel_for(203));
}

TEST(a_schedule_that_cannot_be_launched_is_refused) {
  const RowSums sums(3, 5000);
  sums.schedule(2048);
  CHECK_ERROR(sums.run(), "needs 2048 threads in a block");
}

TEST(a_schedule_that_would_change_the_result_is_refused) {
  const RowSums mismatched(3, 100);
  mismatched.total->split(1, 32)->rFactor({1})->axis(-1)->parallelize(ParallelType::TIDx);
  CHECK_ERROR(mismatched.run(), "would read it from other threads");
}

TEST(transforms_and_bindings_spread_and_tensors_inline) {
  RowSums sums(6, 512);
  TensorView* load = sums.fusion.inputs()[0]->as<TensorView>()->cacheAfter();
  TensorView* partial = sums.total->split(1, 4)->split(1, 32)->rFactor({1, 3});
  TransformPropagator propagator(partial);
  MaxLogicalDomainInfoSpanningTree(partial).traverse(&propagator);
  partial->axis(0)->parallelize(ParallelType::BIDx);
  partial->axis(2)->parallelize(ParallelType::TIDx);
  scheduler_utils::parallelizeAllLike(partial);
  load->axis(3)->parallelize(ParallelType::Vectorize);
  inlineMost();
  CHECK_EQ(load->getComputeAtPosition(), 3);
  CHECK_EQ(partial->getComputeAtPosition(), 1);
  CHECK(sums.total->axis(1)->getParallelType() == ParallelType::TIDx);
  CHECK(sums.run().compiled->text.find("load_vector<4") != std::string::npos);
}

TEST(compute_at_gives_a_producer_the_loops_of_its_consumer) {
  RowSums sums(10, 7);
  TensorView* load = sums.fusion.inputs()[0]->as<TensorView>()->cacheAfter();
  load->computeAt(sums.total->split(0, 4), 2);
  CHECK_EQ(load->nDims(), 3);
  CHECK_EQ(load->getComputeAtPosition(), 2);
  CHECK_ERROR(load->split(1, 2), "is inlined");
  CHECK_ERROR(sums.total->computeAt(load, 1), "is not computed from");
  sums.run();
}

TEST(a_swizzle_removes_the_bank_conflicts_of_reading_down_columns) {
  for (const SwizzleType type : {SwizzleType::NoSwizzle, SwizzleType::XOR, SwizzleType::CyclicShift}) {
    RowSums sums(32, 32);
    TensorView* tile = sums.fusion.inputs()[0]->as<TensorView>()->cacheAfter();
    tile->setMemoryType(MemoryType::Shared);
    tile->split(1, 32)->split(0, 32)->reorder({{1, 2}})->swizzle(type, 2, 3)->axis(3)->parallelize(ParallelType::TIDx);
    sums.total->split(0, 32)->axis(1)->parallelize(ParallelType::TIDx);
    tile->inlineAt(1);
    const auto conflicts = sums.fusion.bankConflictInfo();
    CHECK_EQ(conflicts.size(), type == SwizzleType::NoSwizzle ? 1U : 0U);
    CHECK(conflicts.empty() || conflicts.at(tile) == std::pair(Shape{32}, Shape{}));
    sums.run();
  }
}

}  // namespace
}  // namespace nvfuser::testing
