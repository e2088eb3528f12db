#include <cuda.h>

#include <memory>

#include "driver/cuda_graphs.h"
#include "support/shared_library.h"

namespace nvfuser {
namespace {

#define NVF_GRAPH_FUNCTIONS(X)         \
  X(cuGetErrorString)                  \
  X(cuStreamCreate)                    \
  X(cuStreamBeginCapture_v2)           \
  X(cuStreamEndCapture)                \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphLaunch)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphExecDestroy)

struct GraphApi {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_GRAPH_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE

  GraphApi() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    NVF_REQUIRE(library, "the NVIDIA driver could not be loaded: {}", loader_error());
#define NVF_RESOLVE(name) resolve(library, "the NVIDIA driver", #name, name);
    NVF_GRAPH_FUNCTIONS(NVF_RESOLVE)
#undef NVF_RESOLVE
  }

  void check(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
    fail("CUDA error {} while {}: {}", static_cast<int>(result), action, reason ? reason : "unknown");
  }
};

const GraphApi& api() {
  static const GraphApi loaded;
  return loaded;
}

/// In the default mode, some calls are refused while any thread captures, and end its capture.
class RelaxedMode {
 public:
  RelaxedMode() { api().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedMode(const RelaxedMode&) = delete;
  RelaxedMode& operator=(const RelaxedMode&) = delete;
  ~RelaxedMode() { api().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// The result is null if something has invalidated the capture.
std::shared_ptr<CUgraph_st> end_capture(CUstream stream) {
  CUgraph graph = nullptr;
  if (api().cuStreamEndCapture(stream, &graph) != CUDA_SUCCESS) return nullptr;
  return {graph, api().cuGraphDestroy};
}

}  // namespace

void* new_stream() {
  const RelaxedMode relaxed;
  CUstream stream = nullptr;
  api().check(api().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return stream;
}

GraphLauncher capture_graph(void* stream, const std::function<void()>& work) {
  const RelaxedMode relaxed;
  auto* const captured = static_cast<CUstream>(stream);
  // A relaxed capture forbids other threads nothing.
  if (api().cuStreamBeginCapture_v2(captured, CU_STREAM_CAPTURE_MODE_RELAXED) != CUDA_SUCCESS) return nullptr;
  try {
    work();
  } catch (...) {
    end_capture(captured);
    throw;
  }
  const std::shared_ptr<CUgraph_st> graph = end_capture(captured);
  CUgraphExec made = nullptr;
  if (!graph || api().cuGraphInstantiateWithFlags(&made, graph.get(), 0) != CUDA_SUCCESS) return nullptr;
  // The driver puts off freeing one that is still running.
  const std::shared_ptr<CUgraphExec_st> executable(made, [](CUgraphExec each) {
    const RelaxedMode while_destroying;
    api().cuGraphExecDestroy(each);
  });
  return [executable](void* on) {
    api().check(api().cuGraphLaunch(executable.get(), static_cast<CUstream>(on)), "launching a CUDA graph");
  };
}

}  // namespace nvfuser
