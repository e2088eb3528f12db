// This file takes the place of gpu*.cpp and nvrtc_*.cpp in a build with USE_CUDA=0.

#include "driver/capture.h"
#include "driver/cuda_graphs.h"
#include "driver/gpu.h"
#include "driver/nvrtc_compiler.h"
#include "driver/nvrtc_search.h"
#include "support/require.h"

namespace nvfuser {
namespace {

[[noreturn]] void refuse(const std::string& action) {
  fail("this nvfuser was built with USE_CUDA=0, so it cannot {}; use CPU tensors, or build it again without that",
       action);
}

}  // namespace

bool is_built_with_cuda() { return false; }
int driver_version() { return 0; }
Device& gpu(int index) { refuse(fmt::format("run on cuda:{}", index)); }
bool is_capturing(void* /*stream*/) { refuse("use a CUDA stream"); }
void* new_stream() { refuse("use a CUDA stream"); }
GraphLauncher capture_graph(void* /*stream*/, const std::function<void()>& /*work*/) { refuse("capture a graph"); }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
void set_package_folders(std::vector<std::string> /*folders*/) {}
std::string nvrtc_toolchain(int /*architecture*/) { refuse("compile for a GPU"); }
std::string nvrtc_version() { refuse("use NVRTC"); }
std::filesystem::path nvrtc_folder() { refuse("use NVRTC"); }
Binary compile_cubin(const std::string& /*source*/, int /*architecture*/, DebugInfo /*debug*/, std::string* /*ptx*/,
                     const IsAbandoned& /*is_abandoned*/) {
  refuse("compile for a GPU");
}

}  // namespace nvfuser
