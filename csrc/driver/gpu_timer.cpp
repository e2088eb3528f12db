#include <cuda.h>

#include <algorithm>
#include <utility>

#include "driver/stream_timer.h"
#include "support/shared_library.h"

namespace nvfuser {
namespace {

#define NVF_TIMER_FUNCTIONS(X)         \
  X(cuGetErrorString)                  \
  X(cuCtxGetDevice)                    \
  X(cuDeviceGetAttribute)              \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemsetD32Async)                  \
  X(cuMemcpyDtoDAsync_v2)              \
  X(cuEventCreate)                     \
  X(cuEventRecord)                     \
  X(cuEventSynchronize)                \
  X(cuEventDestroy_v2)

struct TimerApi {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_TIMER_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE
  /// CUDA 13's header gives this name to a version that drivers before 12.8 lack.
  CUresult (*elapsed_time)(float*, CUevent, CUevent) = nullptr;

  TimerApi() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    NVF_REQUIRE(library, "the NVIDIA driver could not be loaded: {}", loader_error());
#define NVF_RESOLVE(name) resolve(library, "the NVIDIA driver", #name, name);
    NVF_TIMER_FUNCTIONS(NVF_RESOLVE)
#undef NVF_RESOLVE
    resolve(library, "the NVIDIA driver", "cuEventElapsedTime", elapsed_time);
  }

  void check(CUresult result) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
    fail("CUDA error {} while timing kernels: {}", static_cast<int>(result), reason ? reason : "unknown");
  }
};

const TimerApi& api() {
  static const TimerApi loaded;
  return loaded;
}

class GpuTimer final : public StreamTimer {
 public:
  GpuTimer(CUstream stream, int64_t bytes_per_second) : stream_(stream), bytes_per_second_(bytes_per_second) {
    CUdevice device = 0;
    api().check(api().cuCtxGetDevice(&device));
    api().check(api().cuDeviceGetAttribute(&cache_bytes_, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device));
    // In the default mode, waiting for an event is refused while another thread captures, and ends its capture.
    api().check(api().cuThreadExchangeStreamCaptureMode(&mode_));
  }
  GpuTimer(const GpuTimer&) = delete;
  GpuTimer& operator=(const GpuTimer&) = delete;
  ~GpuTimer() override {
    marks_.clear();
    api().cuThreadExchangeStreamCaptureMode(&mode_);
  }

  int64_t sweep_bytes() const override { return int64_t{2} * cache_bytes_; }

  void sweep(void* memory, double seconds) override {
    constexpr double kMostSweeps = 256;
    const double wanted = seconds * static_cast<double>(bytes_per_second_) / static_cast<double>(sweep_bytes());
    for (int left = static_cast<int>(std::min(wanted, kMostSweeps)); left >= 0; --left)
      api().check(api().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(memory), 0, sweep_bytes() / 4, stream_));
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    api().check(api().cuMemcpyDtoDAsync_v2(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from),
                                           bytes, stream_));
  }

  void mark() override {
    CUevent event = nullptr;
    api().check(api().cuEventCreate(&event, CU_EVENT_DEFAULT));
    marks_.emplace_back(event, api().cuEventDestroy_v2);
    api().check(api().cuEventRecord(event, stream_));
  }

  std::vector<double> intervals() override {
    const std::vector<Event> marks = std::exchange(marks_, {});
    std::vector<double> seconds;
    for (size_t end = 1; end < marks.size(); end += 2) {
      float milliseconds = 0;
      api().check(api().cuEventSynchronize(marks[end].get()));
      api().check(api().elapsed_time(&milliseconds, marks[end - 1].get(), marks[end].get()));
      seconds.push_back(milliseconds * 1e-3);
    }
    return seconds;
  }

 private:
  using Event = std::shared_ptr<CUevent_st>;

  CUstream stream_;
  int64_t bytes_per_second_;
  int cache_bytes_ = 0;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  std::vector<Event> marks_;
};

}  // namespace

std::unique_ptr<StreamTimer> gpu_timer(void* stream, int64_t bytes_per_second) {
  return std::make_unique<GpuTimer>(static_cast<CUstream>(stream), bytes_per_second);
}

}  // namespace nvfuser
