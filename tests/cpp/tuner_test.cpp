// The tuner's decisions, on a device whose kernels only take time.

#include <cstdlib>

#include "driver/described_arguments.h"
#include "driver/gpu.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/subprocess.h"

namespace nvfuser::testing {
namespace {

constexpr int64_t kUsualThreads = 256;

/// A launch takes 10 us, unless its blocks have `quick_threads`.
class TimedDevice final : public Device {
 public:
  explicit TimedDevice(int64_t quick_threads, double quick_seconds = 5e-6, const Target& target = Target::usual())
      : Device(Argument::kCpu, target), quick_threads_(quick_threads), quick_seconds_(quick_seconds) {}

  Stream current_stream(Host& /*host*/) const override { return {.is_capturing = is_capturing}; }
  std::unique_ptr<StreamTimer> timer(Stream /*stream*/) const override { return std::make_unique<Timer>(*this); }

  bool is_capturing = false;
  bool is_out_of_memory = false;
  mutable int64_t launches = 0;
  mutable int64_t last_threads = 0;

 private:
  class Timer final : public StreamTimer {
   public:
    explicit Timer(const TimedDevice& device) : device_(device) {}
    int64_t sweep_bytes() const override { return 0; }
    void sweep(void* /*memory*/, double /*seconds*/) override {
      if (device_.is_out_of_memory) throw GpuOutOfMemory("no memory");
    }
    void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
    void mark() override { marks_.push_back(device_.now_); }
    std::vector<double> intervals() override {
      std::vector<double> seconds;
      for (size_t end = 1; end < marks_.size(); end += 2) seconds.push_back(marks_[end] - marks_[end - 1]);
      marks_.clear();
      return seconds;
    }

   private:
    const TimedDevice& device_;
    std::vector<double> marks_;
  };

  Compiler compiler(DebugInfo /*debug*/) const override {
    return {[] { return std::string(); },
            [](const Source& /*source*/, const IsAbandoned& /*gone*/) { return Binary(); }};
  }
  Launcher load(const std::string& /*name*/, const Binary& /*binary*/) const override {
    return [this](const kir::LaunchShape& shape, int64_t /*shared*/, void** /*parameters*/, Stream /*stream*/) {
      ++launches;
      last_threads = shape.threads;
      now_ += shape.threads == quick_threads_ ? quick_seconds_ : 10e-6;
    };
  }

  int64_t quick_threads_;
  double quick_seconds_;
  mutable double now_ = 0;
};

/// Points the cache at an empty folder for as long as it lives.
class EmptyCache {
 public:
  EmptyCache() { use(folder_ / "cache"); }
  EmptyCache(const EmptyCache&) = delete;
  EmptyCache& operator=(const EmptyCache&) = delete;
  ~EmptyCache() { use(before_); }

  std::filesystem::path only_record() const {
    const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder_ / "cache"), {});
    CHECK_EQ(files.size(), size_t{1});
    return files[0];
  }
  /// No folder can be made below a file.
  void make_unwritable() const { use(folder_.write("file", "") / "cache"); }

 private:
  static void use(const std::string& path) {
    setenv("NVFUSER_CACHE_DIR", path.c_str(), 1);
  }  // NOLINT(concurrency-mt-unsafe)

  std::string before_ = environment("NVFUSER_CACHE_DIR");
  TemporaryFolder folder_;
};

/// Negates a tensor through a new executor, and returns the threads of the kernel that did it.
int64_t tuned_threads(TimedDevice& device, int64_t length = 1000) {
  FusionFixture built;
  built.fusion.addOutput(neg(built.input({-1})));
  FloatHost host;
  const KernelArgumentHolder given{host.counting({length})};
  device.launches = 0;
  Executor(built.fusion, {.autotune = true}).execute(DescribedArguments(given).values(), device, host);
  return device.last_threads;
}

TEST(the_quickest_candidate_is_chosen_once_for_a_class_of_sizes) {
  const EmptyCache cache;
  TimedDevice first(2 * kUsualThreads);
  CHECK_EQ(tuned_threads(first), 2 * kUsualThreads);
  CHECK(first.launches > 10);
  TimedDevice later(kUsualThreads / 2);
  CHECK_EQ(tuned_threads(later, 900), 2 * kUsualThreads);
  CHECK_EQ(later.launches, 1);
  CHECK_EQ(tuned_threads(later, 2000), kUsualThreads / 2);
}

TEST(another_model_of_gpu_is_tuned_anew) {
  const EmptyCache cache;
  TimedDevice first(2 * kUsualThreads);
  tuned_threads(first);
  Target quicker = Target::usual();
  quicker.bytes_per_second *= 2;
  TimedDevice other(kUsualThreads / 2, 5e-6, quicker);
  CHECK_EQ(tuned_threads(other), kUsualThreads / 2);
}

TEST(a_gain_within_the_noise_leaves_the_planners_choice) {
  const EmptyCache cache;
  TimedDevice device(2 * kUsualThreads, 9.95e-6);
  CHECK_EQ(tuned_threads(device), kUsualThreads);
  CHECK_EQ(tuned_threads(device), kUsualThreads);
  CHECK_EQ(device.launches, 1);
}

TEST(a_damaged_record_is_a_miss_and_is_replaced) {
  const EmptyCache cache;
  TimedDevice first(2 * kUsualThreads);
  tuned_threads(first);
  const std::string whole = read_file(cache.only_record());
  for (const std::string& damaged : {std::string(), whole.substr(0, 17), whole.substr(1), whole + "\n"}) {
    CHECK(write_file(cache.only_record(), damaged));
    CHECK_EQ(tuned_threads(first), 2 * kUsualThreads);
    CHECK(first.launches > 1);
    CHECK_EQ(read_file(cache.only_record()), whole);
  }
}

TEST(the_first_record_stands) {
  const EmptyCache cache;
  CHECK_EQ(keep_record("key", "first"), "first");
  CHECK_EQ(keep_record("key", "second"), "first");
  CHECK(!read_record("another key"));
}

TEST(a_process_remembers_what_it_cannot_write) {
  const EmptyCache cache;
  cache.make_unwritable();
  TimedDevice device(2 * kUsualThreads);
  tuned_threads(device);
  CHECK_EQ(tuned_threads(device), 2 * kUsualThreads);
  CHECK_EQ(device.launches, 1);
}

TEST(a_capture_or_want_of_memory_skips_the_trials_and_records_nothing) {
  for (const auto obstacle : {&TimedDevice::is_capturing, &TimedDevice::is_out_of_memory}) {
    const EmptyCache cache;
    TimedDevice device(2 * kUsualThreads);
    device.*obstacle = true;
    CHECK_EQ(tuned_threads(device), kUsualThreads);
    CHECK_EQ(device.launches, 1);
    device.*obstacle = false;
    CHECK_EQ(tuned_threads(device), 2 * kUsualThreads);
    device.*obstacle = true;
    CHECK_EQ(tuned_threads(device), 2 * kUsualThreads);
  }
}

}  // namespace
}  // namespace nvfuser::testing
