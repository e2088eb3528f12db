// Our use of the CUDA driver, against a mock of it.

#if __has_include(<cuda.h>)

#include <sys/wait.h>

#include <future>

#include "driver/described_arguments.h"
#include "driver/gpu.h"
#include "driver/kernel_packs.h"
#include "driver/nvrtc_compiler.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "mock_driver.h"
#include "support/environment.h"
#include "support/stats.h"

namespace nvfuser::testing {
namespace {

/// A process loads one driver, once. So each test starts this program again, to run alone.
void run_alone(const char* test, void (*body)(MockDriver&)) {
  if (!is_built_with_cuda()) return;
  if (environment("NVFUSER_TEST_IS_ALONE").empty()) {
    const TemporaryFolder cache;
    const CommandResult result =
        run_command({"env", "NVFUSER_TEST_IS_ALONE=1", "NVFUSER_CACHE_DIR=" + (cache / "").string(),
                     std::filesystem::read_symlink("/proc/self/exe"), test});
    CHECK_THAT(result.succeeded, result.text);
    return;
  }
  MockDriver& driver = MockDriver::install();
  body(driver);
  CHECK_EQ(driver.faults, "");
}

#define DRIVER_TEST(name)                       \
  void name##_body(MockDriver& driver);         \
  TEST(name) { run_alone(#name, name##_body); } \
  void name##_body([[maybe_unused]] MockDriver& driver)

/// Runs a fusion of two kernels through an executor of its own.
class Job {
 public:
  Job() {
    FusionFixture built;
    built.fusion.addOutput(abs(segment_set(neg(built.input({8})))));
    executor_.emplace(built.fusion, Options());
  }

  void run(CUstream stream = nullptr, int device = 0, int64_t length = 8) {
    FloatHost host;
    host.stream = stream;
    const KernelArgumentHolder given{host.counting({length})};
    executor_->execute(DescribedArguments(given).values(), gpu(device), host);
  }

 private:
  std::optional<Executor> executor_;
};

/// Loads, launches and forgets this many kernels. They come from the disk cache, but each load is a module of its own.
void churn(int kernels, const std::vector<CUstream>& streams = {nullptr},
           const std::function<void()>& after_each = {}) {
  for (int loaded = 0; loaded < kernels; loaded += 2) {
    Job job;
    for (CUstream stream : streams) job.run(stream);
    gpu(0).forget_kernels();
    if (after_each) after_each();
  }
}

/// Divides each of a few long rows by its sum, which takes a cluster or the grid.
void normalize_rows(int64_t length, CUstream stream) {
  FusionFixture built;
  TensorView* x = built.input({-1, -1});
  built.fusion.addOutput(div(x, sum(x, {1}, true)));
  FloatHost host;
  host.stream = stream;
  const KernelArgumentHolder given{host.counting({2, length})};
  Executor(built.fusion, Options()).execute(DescribedArguments(given).values(), gpu(0), host);
}

DRIVER_TEST(rows_shared_by_the_grid_take_a_launch_for_each_pass) {
  normalize_rows(1 << 22, nullptr);
  CHECK_EQ(std::ssize(driver.launches), 2);
  CHECK(driver.launches[0].blocks > 132);
}

/// Packs the kernels of `normalize_rows` for a GPU that is not there, and then forbids compiling and hides the cache.
KernelPack pack_for(const Target& target, int64_t length) {
  FusionFixture built;
  TensorView* x = built.input({-1, -1});
  built.fusion.addOutput(div(x, sum(x, {1}, true)));
  FloatHost host;
  const KernelArgumentHolder given{host.counting({2, length})};
  Device absent(0, target);
  Executor(built.fusion, Options()).rehearse(DescribedArguments(given).values(), absent, host);
  KernelPack pack = used_entries().pack;
  pack.origin = "of the test";
  // NOLINTBEGIN(concurrency-mt-unsafe): the test has this process to itself
  setenv("NVFUSER_DISABLE", "compile", 1);
  setenv("NVFUSER_CACHE_DIR", "/dev/null/cache", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  return pack;
}

DRIVER_TEST(a_pack_for_another_model_of_the_architecture_is_planned_for_and_launched) {
  const KernelPack pack = pack_for(Target::named("H100-PCIe"), 1 << 22);
  CHECK_ERROR(normalize_rows(1 << 22, nullptr), "No kernel pack is loaded");
  add_pack(pack);
  const int64_t compiles = stats().nvrtc_compiles;
  normalize_rows(1 << 22, nullptr);
  CHECK_EQ(stats().nvrtc_compiles.load(), compiles);
  CHECK_EQ(std::ssize(driver.launches), 2);
  CHECK_EQ(gpu(0).target_of({}).sm_count, 114);
  CHECK_EQ(gpu(0).target().sm_count, 132);
}

DRIVER_TEST(the_nearest_target_that_the_gpu_can_run_is_planned_for) {
  Target too_large = gpu(0).target();
  too_large.shared_bytes_per_block += 1024;
  add_pack({.origin = "a", .targets = {Target::named("A100"), too_large}});
  CHECK_EQ(gpu(0).planned_target().shared_bytes_per_block, gpu(0).target().shared_bytes_per_block);
  add_pack({.origin = "b", .targets = {Target::named("H100-PCIe"), Target::named("H200"), Target::named("H100")}});
  CHECK_EQ(gpu(0).planned_target().bytes_per_second, Target::named("H100").bytes_per_second);
}

DRIVER_TEST(a_cubin_that_is_too_new_for_the_driver_is_not_loaded) {
  driver.version = 12080;
  setenv("NVFUSER_DISABLE", "compile", 1);  // NOLINT(concurrency-mt-unsafe)
  KernelPack pack{.origin = "of the test"};
  const std::string source = "__global__ void nothing() {}";
  const CacheEntry entry = kernel_entry(fmt::format("NVRTC 13.0\n{}\n{}", nvrtc_toolchain(90), source), {"cubin"});
  pack.entries[entry.name] = entry.bytes;
  add_pack(pack);
  const kir::PrintedKernel printed{"nothing", source};
  FloatHost host;
  CHECK_ERROR(gpu(0).kernels_for(std::array{&printed}, host),
              "compiled by NVRTC 13.0, which is too new for this driver");
  CHECK_EQ(driver.loaded_modules(), 0);
}

#if CUDA_VERSION >= 13000
DRIVER_TEST(grids_and_clusters_fit_a_green_context) {
  CUgreenCtx_st share{{.smCount = 16, .smCoscheduledAlignment = 2}};
  CUstream_st stream{.green = &share};
  normalize_rows(1 << 16, nullptr);
  CHECK_EQ(driver.launches.back().cluster, 8U);
  for (const int64_t length : {1 << 16, 1 << 22}) {
    normalize_rows(length, &stream);
    CHECK(driver.launches.back().cluster <= 2 && driver.launches.back().blocks <= 4 * 16);
  }
}
#endif

DRIVER_TEST(a_current_green_context_stays_current_for_its_default_stream) {
  CUgreenCtx_st share{{.smCount = 16}};
  CUctx_st context{&share};
  MockDriver::current = &context;
  Job().run();
  CHECK(driver.launches.back().context == &context && MockDriver::current == &context);
  CHECK(driver.modules.back().context == driver.contexts.data());
  Job().run(nullptr, 1);
  CHECK(driver.launches.back().context == &driver.contexts[1] && MockDriver::current == &context);
}

DRIVER_TEST(forgotten_kernels_are_unloaded_from_the_driver) {
  CUstream_st side;
  driver.another_thread_captures = true;
  churn(300, {nullptr, &side}, [&] {
    driver.finish(nullptr);
    driver.finish(&side);
    CHECK(driver.loaded_modules() <= 40 && driver.live_events <= 8);
  });
  CHECK_EQ(std::ssize(driver.modules), 300);
  CHECK(MockDriver::mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

DRIVER_TEST(a_kernel_that_still_runs_on_any_stream_stays_in_the_driver) {
  CUstream_st slow;
  churn(80, {nullptr, &slow}, [&] { driver.finish(nullptr); });
  CHECK_EQ(driver.loaded_modules(), 80);
  driver.finish(&slow);
  churn(2);
  CHECK(driver.loaded_modules() <= 4);
}

DRIVER_TEST(a_kernel_that_a_graph_or_a_program_holds_stays_in_the_driver) {
  CUstream_st stream;
  Job kept;
  kept.run(&stream);
  gpu(0).forget_kernels();
  {
    Job captured;
    captured.run(&stream);
    stream.is_capturing = true;
    captured.run(&stream);
    stream.is_capturing = false;
    gpu(0).forget_kernels();
  }
  churn(100, {&stream}, [&] { driver.finish(&stream); });
  CHECK(driver.loaded_modules() < 50);
  for (int i = 0; i < 4; ++i) CHECK(driver.modules[i].is_loaded);
  kept.run(&stream);
}

DRIVER_TEST(nothing_is_unloaded_from_the_driver_in_a_capture) {
  CUstream_st stream;
  churn(40, {&stream});
  driver.finish(&stream);
  stream.is_capturing = true;
  churn(4, {&stream});
  CHECK_EQ(driver.loaded_modules(), 44);
}

DRIVER_TEST(a_call_asks_the_driver_about_capture_at_most_once) {
  CUstream_st side;
  Job job;
  job.run();
  CHECK_EQ(driver.capture_queries, 0);
  job.run(&side);
  CHECK_EQ(driver.capture_queries, 1);
  CHECK_EQ(side.launched, 2);
}

DRIVER_TEST(the_driver_context_is_switched_and_restored) {
  Job job;
  for (CUcontext before : {CUcontext(), driver.contexts.data()}) {
    MockDriver::current = before;
    job.run(nullptr, 1);
    CHECK(MockDriver::current == before);
  }
  job.run(nullptr, 0);
  CHECK(driver.modules.front().context == &driver.contexts[1] && driver.modules.back().context == &driver.contexts[0]);
  CHECK_ERROR(gpu(2), "there is no device cuda:2; this machine has 2");
  CHECK_ERROR(gpu(1000), "there is no device cuda:1000");
}

DRIVER_TEST(a_driver_with_no_memory_costs_one_call) {
  Job job;
  driver.is_out_of_memory = true;
  CHECK_ERROR(job.run(), "CUDA out of memory while loading a kernel");
  driver.is_out_of_memory = false;
  job.run();
  CHECK_EQ(driver.loaded_modules(), 2);
}

bool child_is_told_to_spawn(Job& job) {
  const pid_t child = fork();
  if (child == 0) _exit(error_of([&] { job.run(); }).find("use multiprocessing's 'spawn'") == std::string::npos);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

DRIVER_TEST(a_child_forked_after_the_driver_started_is_refused) {
  Job job;
  driver.started_in = getpid();  // by torch
  CHECK(child_is_told_to_spawn(job));
  job.run();
  CHECK(child_is_told_to_spawn(job));
  job.run();
}

DRIVER_TEST(eight_threads_share_the_driver) {
  std::array<CUstream_st, 8> streams;
  Job shared;
  std::vector<std::future<void>> threads;
  threads.reserve(streams.size());
  for (CUstream_st& stream : streams) {
    threads.push_back(std::async(std::launch::async, [&] {
      for (int64_t length = 8; length < 40; length += 4) {
        shared.run(&stream, 1, length);
        churn(2, {&stream});
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  for (const CUstream_st& stream : streams) CHECK_EQ(stream.launched, 32);
}

}  // namespace
}  // namespace nvfuser::testing

#endif
