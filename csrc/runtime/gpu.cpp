// The one file that sees the CUDA driver.

#include "runtime/gpu.h"

#include <cuda.h>

#include <map>

#include "runtime/capture.h"
#include "runtime/shared_library.h"

namespace nvfuser {
namespace {

#define NVF_DRIVER_FUNCTIONS(X) \
  X(cuInit)                     \
  X(cuGetErrorString)           \
  X(cuDeviceGetCount)           \
  X(cuDeviceGet)                \
  X(cuDeviceGetAttribute)       \
  X(cuDevicePrimaryCtxRetain)   \
  X(cuCtxGetCurrent)            \
  X(cuCtxSetCurrent)            \
  X(cuModuleLoadData)           \
  X(cuModuleGetFunction)        \
  X(cuModuleUnload)             \
  X(cuFuncGetAttribute)         \
  X(cuFuncSetAttribute)         \
  X(cuStreamIsCapturing)        \
  X(cuLaunchKernelEx)

struct Driver {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_DRIVER_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    NVF_REQUIRE(library, "the NVIDIA driver could not be loaded: {}", loader_error());
#define NVF_RESOLVE(name) resolve(library, "the NVIDIA driver", #name, name);
    NVF_DRIVER_FUNCTIONS(NVF_RESOLVE)
#undef NVF_RESOLVE
    check(cuInit(0), "starting CUDA");
  }

  void check(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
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

Target target_of(CUdevice device) {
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
          .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)};
}

void launch(CUfunction function, const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters, void* stream) {
  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].value;
  };
  if (shape.is_cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (shape.cluster > 1)
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {1, static_cast<unsigned>(shape.cluster), 1};
  if (shape.starts_early)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
  const auto narrow = [](int64_t size) { return static_cast<unsigned>(size); };
  const CUlaunchConfig config{.gridDimX = narrow(shape.grid[0]),
                              .gridDimY = narrow(shape.grid[1]),
                              .gridDimZ = narrow(shape.grid[2]),
                              .blockDimX = narrow(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = narrow(shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = count};
  driver().check(driver().cuLaunchKernelEx(&config, function, parameters, nullptr), "launching a kernel");
}

class Gpu final : public Device {
 public:
  explicit Gpu(int index) : Device(index, target_of(device_at(index))) {
    driver().check(driver().cuDevicePrimaryCtxRetain(&context_, device_at(index)), "creating a context");
  }

  // Torch takes its current device from the current context, so this steers allocation too.
  std::shared_ptr<void> activate() override {
    CUcontext previous = nullptr;
    driver().check(driver().cuCtxGetCurrent(&previous), "reading the context");
    if (previous == context_) return nullptr;
    driver().check(driver().cuCtxSetCurrent(context_), "switching the context");
    // A new thread has no context and means device 0, so there it can keep this one.
    if (!previous && index() == 0) return nullptr;
    return {context_, [previous](void*) { driver().cuCtxSetCurrent(previous); }};
  }

 private:
  // Modules stay loaded, because a captured graph may launch them long after we have forgotten them.
  Launcher load(const std::string& name, const Binary& binary) const override {
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    driver().check(driver().cuModuleLoadData(&module, binary.image.data()), "loading a kernel");
    driver().check(driver().cuModuleGetFunction(&function, module, name.c_str()), "loading a kernel");
    driver().check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               static_cast<int>(target().shared_bytes_per_block)),
                   "allowing a kernel its shared memory");
    return std::bind_front(launch, function);
  }

  Launcher load_embedded(const std::string& name, std::string_view fatbin, Binary& binary) const override {
    // It may hold nothing for this GPU, or come from a CUDA that is newer than the driver.
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    if (driver().cuModuleLoadData(&module, fatbin.data()) != CUDA_SUCCESS) return nullptr;
    int registers = 0;
    int written_for = 0;
    if (driver().cuModuleGetFunction(&function, module, name.c_str()) != CUDA_SUCCESS ||
        driver().cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function) != CUDA_SUCCESS ||
        driver().cuFuncGetAttribute(&written_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, function) != CUDA_SUCCESS) {
      driver().cuModuleUnload(module);
      return nullptr;
    }
    binary = {std::string(fatbin), registers};
    // PTX for an older GPU does not wait for the kernel before it.
    const bool can_wait = Target{.architecture = written_for}.has_early_starts();
    return [function, can_wait](kir::LaunchShape shape, int64_t shared_bytes, void** parameters, void* stream) {
      shape.starts_early &= can_wait;
      launch(function, shape, shared_bytes, parameters, stream);
    };
  }

  CUcontext context_ = nullptr;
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
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().check(driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status), "querying a stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

Device& gpu(int index) {
  static std::mutex mutex;
  static std::map<int, Gpu> gpus;
  const std::scoped_lock lock(mutex);
  return gpus.try_emplace(index, index).first->second;
}

}  // namespace nvfuser
