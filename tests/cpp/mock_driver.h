#pragma once

// A libcuda.so.1 of two GPUs that run nothing. It keeps the rules of cuda.h, and notes each one that is broken.

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "harness.h"
#include "support/require.h"
#include "support/subprocess.h"

struct CUgreenCtx_st {
  CUdevSmResource sm;
};

struct CUctx_st {
  /// Set in a green context of the first GPU.
  CUgreenCtx green = nullptr;
};

struct CUstream_st {
  bool is_capturing = false;
  CUgreenCtx green = nullptr;
  /// It finishes its launches only when a test says so.
  int64_t launched = 0;
  int64_t finished = 0;
};

struct CUevent_st {
  CUstream stream = nullptr;
  int64_t follows = 0;
};

struct CUmod_st {
  CUcontext context;
  bool is_loaded = true;
  bool is_in_graph = false;
  std::map<CUstream, int64_t> last_launches;
};

namespace nvfuser::testing {

class MockDriver {
 public:
  /// Loads it, so that the core finds it by name. The process must not have loaded another.
  static MockDriver& install() {
    static auto* driver = new MockDriver();
    return *driver;
  }

  int64_t loaded_modules() const { return std::ranges::count(modules, true, &CUmod_st::is_loaded); }
  void finish(CUstream stream) { real(stream)->finished = real(stream)->launched; }

  std::array<CUctx_st, 2> contexts;
  std::deque<CUmod_st> modules;
  struct Launch {
    CUcontext context;
    unsigned blocks;
    unsigned cluster;
  };
  std::vector<Launch> launches;
  std::string faults;
  int version = 13000;
  int64_t live_events = 0;
  int64_t capture_queries = 0;
  bool is_out_of_memory = false;
  bool another_thread_captures = false;
  /// The process that called cuInit.
  pid_t started_in = 0;
  static inline thread_local CUcontext current = nullptr;
  static inline thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

 private:
  MockDriver() {
    self = this;
    define("cuInit", [](unsigned) {
      if (self->started_in == 0) self->started_in = getpid();
      return self->started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    });
    define("cuDriverGetVersion", [](int* version) { return gives(version, self->version); });
    define("cuGetErrorString", [](CUresult, const char** text) { return gives(text, "the mock refuses"); });
    define("cuDeviceGetCount", [](int* count) { return gives(count, 2); });
    define("cuDeviceGet", [](CUdevice* device, int index) { return gives(device, index); });
    define("cuDeviceGetAttribute", [](int* value, CUdevice_attribute which) { return gives(value, of_h100(which)); });
    define("cuDevicePrimaryCtxRetain", [](CUcontext* context, int at) { return gives(context, &self->contexts[at]); });
    define("cuCtxGetCurrent", [](CUcontext* context) { return gives(context, current); });
    define("cuCtxGetDevice", [](CUdevice* device) { return gives(device, current == &self->contexts[1] ? 1 : 0); });
    define("cuStreamGetGreenCtx",
           [](CUstream stream, CUgreenCtx* green) { return gives(green, stream ? stream->green : current->green); });
    define("cuGreenCtxGetDevResource",
           [](CUgreenCtx green, CUdevResource* resource) { return gives(&resource->sm, green->sm); });
    define("cuCtxSetCurrent", [](CUcontext context) { return gives(&current, context); });
    define("cuThreadExchangeStreamCaptureMode",
           [](CUstreamCaptureMode* other) { return gives(other, std::exchange(mode, *other)); });
    define("cuStreamIsCapturing", [](CUstream stream, CUstreamCaptureStatus* status) {
      ++self->capture_queries;
      return gives(status,
                   real(stream)->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
    });
    define_modules();
    define_events();
    define_compiler();
    const TemporaryFolder folder;
    for (const char* name : {"libcuda.so.1", "libnvrtc.so.13"}) {
      const CommandResult built = run_command({"cc", "-shared", "-fPIC", fmt::format("-Wl,-soname,{}", name), "-o",
                                               folder / name, folder.write("mock.c", source_)});
      CHECK_THAT(built.succeeded, built.text);
      CHECK(dlopen((folder / name).c_str(), RTLD_NOW));
    }
  }

  void define_modules() {
    define("cuModuleLoadData", [](CUmodule* module, const void*) {
      expect(current, "a load with no context");
      return self->is_out_of_memory ? CUDA_ERROR_OUT_OF_MEMORY : gives(module, &self->modules.emplace_back(current));
    });
    define("cuModuleGetFunction", [](CUmodule* function, CUmodule module) { return gives(function, module); });
    define("cuFuncGetAttribute", [](int* value) { return gives(value, 90); });
    define("cuTensorMapEncodeTiled", [] { return CUDA_SUCCESS; });
    define("cuFuncSetAttribute", [] { return CUDA_SUCCESS; });
    define("cuModuleUnload", [](CUmodule module) {
      expect_safe_call();
      expect(module->is_loaded && module->context == current, "an unload of a module that is not in this context");
      expect(!module->is_in_graph, "an unload of a module that a graph holds");
      for (const auto& [stream, launch] : module->last_launches)
        expect(stream->finished >= launch, "an unload of a module that is running");
      return gives(&module->is_loaded, false);
    });
    define("cuLaunchKernelEx", [](const CUlaunchConfig* config, CUmodule module) {
      CUcontext primary = current && current->green ? self->contexts.data() : current;
      expect(module->is_loaded && module->context == primary, "a launch of a module that is not in this context");
      self->launches.push_back({current, config->gridDimX * config->gridDimY, 1});
      for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
        expect(attribute.id != CU_LAUNCH_ATTRIBUTE_COOPERATIVE, "a launch that needs the whole GPU");
        if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
          self->launches.back().cluster = attribute.value.clusterDim.y;
      }
      CUstream stream = real(config->hStream);
      return stream->is_capturing ? gives(&module->is_in_graph, true)
                                  : gives(&module->last_launches[stream], ++stream->launched);
    });
  }

  void define_events() {
    define("cuEventCreate", [](CUevent* event) {
      ++self->live_events;
      return gives(event, new CUevent_st());
    });
    define("cuEventDestroy_v2", [](CUevent event) {
      --self->live_events;
      delete event;
      return CUDA_SUCCESS;
    });
    define("cuEventRecord", [](CUevent event, CUstream stream) {
      expect(!real(stream)->is_capturing, "an event in a capture");
      return gives(event, CUevent_st{real(stream), real(stream)->launched});
    });
    define("cuEventQuery", [](CUevent event) {
      expect_safe_call();
      return event->stream->finished >= event->follows ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    });
  }

  /// A second copy of the library stands in for NVRTC, which the C++ tests do not need. All that it makes is one byte.
  void define_compiler() {
    define("nvrtcVersion", [](int* major) { return gives(major, 13); });
    define("nvrtcGetNumSupportedArchs", [](int* count) { return gives(count, 1); });
    define("nvrtcGetSupportedArchs", [](int* architectures) { return gives(architectures, 90); });
    for (const std::string result : {"ProgramLog", "CUBIN", "PTX"}) {
      define("nvrtcGet" + result + "Size", [](void*, size_t* bytes) { return gives(bytes, 1); });
      define("nvrtcGet" + result, [] { return CUDA_SUCCESS; });
    }
    for (const std::string action : {"CreateProgram", "DestroyProgram", "CompileProgram", "GetErrorString"})
      define("nvrtc" + action, [] { return CUDA_SUCCESS; });
  }

  /// The library's function only forwards its arguments, which are all pointers and integers.
  template <class Body>
  void define(const std::string& name, Body /*body*/) {
    source_ += fmt::format("int {}(long a, long b) {{ return ((int (*)(long, long)){})(a, b); }}\n", name,
                           locked(&Body::operator()));
  }
  template <class Body, class... Arguments>
  static void* locked(CUresult (Body::* /*call*/)(Arguments...) const) {
    return reinterpret_cast<void*>(+[](Arguments... arguments) {
      const std::scoped_lock lock(self->mutex_);
      return Body()(arguments...);
    });
  }

  template <class Place, class Value>
  static CUresult gives(Place* place, Value value) {
    *place = value;
    return CUDA_SUCCESS;
  }
  static CUstream real(CUstream stream) { return stream ? stream : &self->default_stream_; }
  static void expect(bool holds, const char* fault) {
    if (!holds) self->faults += fmt::format("{}\n", fault);
  }
  static void expect_safe_call() {
    expect(!self->another_thread_captures || mode == CU_STREAM_CAPTURE_MODE_RELAXED,
           "another thread's capture is spoilt");
  }

  static int of_h100(CUdevice_attribute which) {
    return std::map<CUdevice_attribute, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                                             {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
                                             {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
                                             {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
                                             {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
                                             {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
                                             {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
                                             {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 1},
                                             {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
                                             {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120}}
        .at(which);
  }

  static inline MockDriver* self = nullptr;
  std::string source_;
  std::mutex mutex_;
  CUstream_st default_stream_;
};

}  // namespace nvfuser::testing
