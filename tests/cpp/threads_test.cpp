// For ThreadSanitizer above all: `scripts/test --only thread-sanitizer`.

#include <future>

#include "driver/described_arguments.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"

namespace nvfuser::testing {
namespace {

Fusion scaled_row_sums(double factor) {
  FusionFixture built;
  built.fusion.addOutput(sum(mul(built.input({2, 2}), IrBuilder::create<Val>(factor)), {1}));
  return built.fusion;
}

/// The first row holds 0, 1, 2 and 3.
float first_sum(Executor& executor, int64_t rows) {
  FloatHost host;
  const KernelArgumentHolder given{host.counting({rows, 4})};
  return *static_cast<float*>(executor.execute(DescribedArguments(given).values(), emulator::device(), host)[0].data);
}

TEST(eight_threads_define_compile_and_run) {
  const Fusion original = scaled_row_sums(5);
  Executor shared(original, {});
  std::vector<std::future<void>> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      Executor own(scaled_row_sums(2 + thread % 2), {});
      Executor copy(original, {});
      for (int64_t rows = 9; rows < 16; rows += 2) {
        CHECK_EQ(first_sum(shared, rows), 30.F);
        CHECK_EQ(first_sum(copy, rows), 30.F);
        CHECK_EQ(first_sum(own, rows), thread % 2 == 0 ? 12.F : 18.F);
        CHECK(shared.last_program());
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace
}  // namespace nvfuser::testing
