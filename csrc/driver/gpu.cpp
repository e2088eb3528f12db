#include "driver/gpu.h"

#include <cuda.h>
#include <pthread.h>

#include <algorithm>

#include "driver/capture.h"
#include "driver/kernel_packs.h"
#include "support/shared_library.h"
#include "support/stats.h"

namespace nvfuser {
namespace {

#define NVF_DRIVER_FUNCTIONS(X)        \
  X(cuInit)                            \
  X(cuGetErrorString)                  \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetCurrent)                   \
  X(cuCtxSetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuModuleUnload)                    \
  X(cuFuncGetAttribute)                \
  X(cuFuncSetAttribute)                \
  X(cuStreamIsCapturing)               \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate)                     \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventDestroy_v2)                 \
  X(cuTensorMapEncodeTiled)            \
  X(cuLaunchKernelEx)

constexpr char kAfterFork[] =
    "CUDA cannot be used in a process that was forked after its parent had started it; use multiprocessing's 'spawn' "
    "or 'forkserver' method";

/// Whether this process was forked from one in which we had started CUDA.
constinit std::atomic<bool> has_lost_cuda = false;

struct Driver {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_DRIVER_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE
  /// It is null in a driver that is older than green contexts.
  decltype(&::cuStreamGetGreenCtx) green_context_of = nullptr;
  decltype(&::cuGreenCtxGetDevResource) resource_of = nullptr;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    NVF_REQUIRE(library, "the NVIDIA driver could not be loaded: {}", loader_error());
#define NVF_RESOLVE(name) resolve(library, "the NVIDIA driver", #name, name);
    NVF_DRIVER_FUNCTIONS(NVF_RESOLVE)
#undef NVF_RESOLVE
    green_context_of = reinterpret_cast<decltype(green_context_of)>(dlsym(library, "cuStreamGetGreenCtx"));
    if (green_context_of) resolve(library, "the NVIDIA driver", "cuGreenCtxGetDevResource", resource_of);
    const CUresult started = cuInit(0);
    NVF_REQUIRE(started != CUDA_ERROR_NOT_INITIALIZED, "CUDA could not be started. {}", kAfterFork);
    check(started, "starting CUDA");
    pthread_atfork(nullptr, nullptr, [] { has_lost_cuda = true; });
  }

  void check(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      throw GpuOutOfMemory(fmt::format(
          "CUDA out of memory while {}. That needs memory which torch does not hold: try torch.cuda.empty_cache()",
          action));
    }
    fail("CUDA error {} while {}: {}", static_cast<int>(result), action, reason ? reason : "unknown");
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

CUdevice device_at(int index) {
  int count = 0;
  driver().check(driver().cuDeviceGetCount(&count), "counting GPUs");
  NVF_REQUIRE(0 <= index && index < count, "there is no device cuda:{}; this machine has {}", index, count);
  CUdevice device = 0;
  driver().check(driver().cuDeviceGet(&device, index), "opening the GPU");
  return device;
}

Target described(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver().check(driver().cuDeviceGetAttribute(&value, which, device), "querying the GPU");
    return value;
  };
  return {.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .threads_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
          .threads_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
          .registers_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
          .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .cluster_size = attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0 ? 8 : 1,
          // The clock is in kHz, and each cycle has two transfers.
          .bytes_per_second = int64_t{2000} * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                              attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8};
}

/// Returns null if the stream has the whole GPU. The default stream is that of the current context.
CUgreenCtx green_context_of(CUstream stream) {
  CUgreenCtx context = nullptr;
  if (driver().green_context_of) driver().check(driver().green_context_of(stream, &context), "querying a stream");
  return context;
}

/// The SMs of a green context, and how many of them are sure to be able to form one cluster.
std::pair<int64_t, int64_t> sms_of(CUgreenCtx context) {
  CUdevResource resource{};
  driver().check(driver().resource_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM), "querying a green context");
#if CUDA_VERSION >= 13000
  return {resource.sm.smCount, std::max(resource.sm.smCoscheduledAlignment, 1U)};
#else
  return {resource.sm.smCount, 1};
#endif
}

void launch(CUfunction function, const kir::LaunchShape& shape, bool can_wait, int64_t shared_bytes, void** parameters,
            CUstream stream) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].value;
  };
  if (shape.cluster > 1)
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {1, static_cast<unsigned>(shape.cluster), 1};
  if (shape.uses_dependent_launch && can_wait)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  const auto narrow = [](int64_t size) { return static_cast<unsigned>(size); };
  const CUlaunchConfig config{.gridDimX = narrow(shape.grid[0]),
                              .gridDimY = narrow(shape.grid[1]),
                              .gridDimZ = narrow(shape.grid[2]),
                              .blockDimX = narrow(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = narrow(shared_bytes),
                              .hStream = stream,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  driver().check(driver().cuLaunchKernelEx(&config, function, parameters, nullptr), "launching a kernel");
}

/// Unloads the modules of one GPU that nothing will launch again, once their last launches have finished.
///
/// It never waits, and touches only a stream that is about to be launched on: waiting for the device would spoil
/// another thread's capture, and any other stream may have been destroyed.
class Unloader {
 public:
  void retire(CUmodule module, std::vector<CUstream> streams) {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({module, std::move(streams)});
  }

  /// The stream is not capturing.
  void collect(CUstream stream) {
    const std::scoped_lock lock(mutex_);
    if (retired_.size() < kBatch) return;
    // In the default mode, these calls are refused while any thread captures, and end its capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().check(driver().cuThreadExchangeStreamCaptureMode(&mode), "unloading kernels");
    const std::unique_ptr<CUstreamCaptureMode, CUresult (*)(CUstreamCaptureMode*)> restore(
        &mode, driver().cuThreadExchangeStreamCaptureMode);
    Event now;
    for (Retired& each : retired_) {
      if (std::ranges::count(each.streams, stream) == 0) continue;
      if (!now) now = recorded(stream);
      each.ends.push_back(now);
      std::erase(each.streams, stream);
    }
    const auto has_passed = [](const Event& end) { return driver().cuEventQuery(end.get()) == CUDA_SUCCESS; };
    stats().kernel_unloads += static_cast<int64_t>(std::erase_if(retired_, [&](const Retired& each) {
      return each.streams.empty() && std::ranges::all_of(each.ends, has_passed) &&
             driver().cuModuleUnload(each.module) == CUDA_SUCCESS;
    }));
  }

 private:
  static constexpr size_t kBatch = 32;

  using Event = std::shared_ptr<CUevent_st>;
  struct Retired {
    CUmodule module;
    /// Each stream that it was launched on is here, or has an event in `ends` that follows those launches.
    std::vector<CUstream> streams;
    std::vector<Event> ends;
  };

  static Event recorded(CUstream stream) {
    CUevent created = nullptr;
    driver().check(driver().cuEventCreate(&created, CU_EVENT_DISABLE_TIMING), "unloading kernels");
    Event event(created, driver().cuEventDestroy_v2);
    driver().check(driver().cuEventRecord(created, stream), "unloading kernels");
    return event;
  }

  std::mutex mutex_;
  std::vector<Retired> retired_;
};

/// A loaded module, which knows where it has been launched.
class Module {
 public:
  Module(CUmodule module, Unloader& unloader) : module_(module), unloader_(unloader) {}
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  // A captured one stays for good, since its graph may outlive every reference of ours. So does one that has run in a
  // green context, whose default stream has the same handle as the primary context's.
  ~Module() {
    if (!stays_) unloader_.retire(module_, std::move(streams_));
  }

  void before_launch(Stream stream) {
    if (stream.is_capturing || stream.sm_count != 0) {
      stays_ = true;
    } else if (last_stream_.load(std::memory_order_relaxed) != stream.handle) {
      if (is_new(static_cast<CUstream>(stream.handle))) unloader_.collect(static_cast<CUstream>(stream.handle));
    }
  }

 private:
  bool is_new(CUstream stream) {
    const std::scoped_lock lock(mutex_);
    const bool is_known = std::ranges::count(streams_, stream) != 0;
    if (!is_known) streams_.push_back(stream);
    last_stream_.store(stream, std::memory_order_relaxed);
    return !is_known;
  }

  CUmodule module_;
  Unloader& unloader_;
  std::atomic<bool> stays_ = false;
  /// It starts as a value that no stream has, since null is the default stream's handle.
  std::atomic<void*> last_stream_ = this;
  std::mutex mutex_;
  std::vector<CUstream> streams_;
};

Launcher launcher(std::shared_ptr<Module> module, CUfunction function, bool can_wait) {
  return [module = std::move(module), function, can_wait](const kir::LaunchShape& shape, int64_t shared_bytes,
                                                          void** parameters, Stream stream) {
    module->before_launch(stream);
    launch(function, shape, can_wait, shared_bytes, parameters, static_cast<CUstream>(stream.handle));
  };
}

void encode_tensor_map(const TensorMap& map, void* first_element, EncodedTensorMap& encoded) {
  std::array<cuuint64_t, TensorMap::kMostDimensions> sizes{};
  std::array<cuuint64_t, TensorMap::kMostDimensions> strides{};
  std::array<cuuint32_t, TensorMap::kMostDimensions> box{};
  std::array<cuuint32_t, TensorMap::kMostDimensions> steps{};
  for (size_t i = 0; i < map.dimensions.size(); ++i) {
    sizes.at(i) = map.dimensions[i].size;
    strides[i] = map.dimensions[i].stride;
    box[i] = map.dimensions[i].box;
    steps[i] = map.dimensions[i].step;
  }
  // A copy only moves bits, so one type serves for each size.
  constexpr std::array kTypes = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  constexpr std::array kSwizzles = {CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B,
                                    CU_TENSOR_MAP_SWIZZLE_128B};
  const auto width_of = [](int64_t number) { return std::bit_width(static_cast<uint64_t>(number)); };
  driver().check(driver().cuTensorMapEncodeTiled(
                     reinterpret_cast<CUtensorMap*>(&encoded), kTypes.at(width_of(map.element_bytes / 2)),
                     map.dimensions.size(), first_element, sizes.data(), &strides[1], box.data(), steps.data(),
                     CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzles.at(width_of(map.swizzle_bytes / 32)),
                     CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "describing a tensor for TMA");
}

class Gpu final : public Device {
 public:
  explicit Gpu(int index) : Device(index, described(device_at(index))), device_(device_at(index)) {
    driver().check(driver().cuDevicePrimaryCtxRetain(&context_, device_), "creating a context");
  }

  // Torch takes its current device from the current context, so this steers allocation too.
  std::shared_ptr<void> activate() override {
    CUcontext current = current_context();
    if (current == context_ || (current && is_own_green_context())) return nullptr;
    return enter_primary_context();
  }

  Target planned_target() const override { return target_in_packs(target()); }

  Stream current_stream(Host& host) const override {
    auto* handle = static_cast<CUstream>(host.current_stream(index()));
    Stream stream{handle, is_capturing(handle)};
    if (CUgreenCtx green = green_context_of(handle)) {
      const auto [sms, together] = sms_of(green);
      stream.sm_count = static_cast<int16_t>(sms);
      stream.cluster_size = static_cast<int16_t>(std::min(floor_pow2(together), target().cluster_size));
    }
    return stream;
  }

  std::unique_ptr<StreamTimer> timer(Stream stream) const override {
    return gpu_timer(stream.handle, target().bytes_per_second);
  }

 private:
  static CUcontext current_context() {
    CUcontext context = nullptr;
    driver().check(driver().cuCtxGetCurrent(&context), "reading the context");
    return context;
  }

  /// Then torch's default stream is that context's, and ours must be too.
  bool is_own_green_context() const {
    CUdevice device = 0;
    driver().check(driver().cuCtxGetDevice(&device), "reading the context");
    return device == device_ && green_context_of(nullptr);
  }

  std::shared_ptr<void> enter_primary_context() const {
    CUcontext previous = current_context();
    if (previous == context_) return nullptr;
    driver().check(driver().cuCtxSetCurrent(context_), "switching the context");
    // A new thread has no context and means device 0, so there it can keep this one.
    if (!previous && index() == 0) return nullptr;
    return {context_, [previous](void*) { driver().cuCtxSetCurrent(previous); }};
  }

  // Green contexts share the modules of the primary one, which outlives them.
  Launcher load(const std::string& name, const Binary& binary) const override {
    const auto in_primary = enter_primary_context();
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    driver().check(driver().cuModuleLoadData(&module, binary.image.data()), "loading a kernel");
    auto owner = std::make_shared<Module>(module, unloader_);
    driver().check(driver().cuModuleGetFunction(&function, module, name.c_str()), "loading a kernel");
    driver().check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               static_cast<int>(target().shared_bytes_per_block)),
                   "allowing a kernel its shared memory");
    return launcher(std::move(owner), function, true);
  }

  TensorMapEncoder tensor_map_encoder() const override { return encode_tensor_map; }

  Launcher load_embedded(const std::string& name, std::string_view fatbin, Binary& binary) const override {
    const auto in_primary = enter_primary_context();
    // It may hold nothing for this GPU, or come from a CUDA that is newer than the driver.
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    if (driver().cuModuleLoadData(&module, fatbin.data()) != CUDA_SUCCESS) return nullptr;
    auto owner = std::make_shared<Module>(module, unloader_);
    int registers = 0;
    int written_for = 0;
    if (driver().cuModuleGetFunction(&function, module, name.c_str()) != CUDA_SUCCESS ||
        driver().cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function) != CUDA_SUCCESS ||
        driver().cuFuncGetAttribute(&written_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, function) != CUDA_SUCCESS) {
      return nullptr;
    }
    binary = {std::string(fatbin), registers};
    // PTX for an older GPU does not wait for the kernel before it.
    return launcher(std::move(owner), function, Target{.architecture = written_for}.has_dependent_launch());
  }

  CUdevice device_;
  CUcontext context_ = nullptr;
  mutable Unloader unloader_;
};

}  // namespace

bool is_built_with_cuda() { return true; }

int driver_version() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return 0;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  resolve(library, "the NVIDIA driver", "cuDriverGetVersion", get_version);
  int version = 0;
  return get_version(&version) == CUDA_SUCCESS ? version : 0;
}

bool is_capturing(void* stream) {
  if (!stream) return false;  // the default stream cannot be captured, and asking about it can fail
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().check(driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status), "querying a stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

Device& gpu(int index) {
  // They are never destroyed, since kernels that refer to them may outlive them. Torch numbers its devices with a
  // signed byte.
  static constinit std::array<std::atomic<Gpu*>, 128> gpus{};
  static constinit std::mutex mutex;
  NVF_REQUIRE(!has_lost_cuda, "{}", kAfterFork);
  NVF_REQUIRE(0 <= index && index < std::ssize(gpus), "there is no device cuda:{}", index);
  if (Gpu* known = gpus[index]) return *known;
  const std::scoped_lock lock(mutex);
  if (!gpus[index]) gpus[index] = new Gpu(index);
  return *gpus[index];
}

}  // namespace nvfuser
