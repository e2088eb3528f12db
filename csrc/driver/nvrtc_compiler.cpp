#include "driver/nvrtc_compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>

#include "driver/gpu.h"
#include "driver/nvrtc_search.h"
#include "driver/nvrtc_signals.h"
#include "support/environment.h"
#include "support/paths.h"
#include "support/shared_library.h"
#include "support/stats.h"
#include "support/verifying.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

#define NVF_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion)              \
  X(nvrtcGetNumSupportedArchs) \
  X(nvrtcGetSupportedArchs)    \
  X(nvrtcCreateProgram)        \
  X(nvrtcDestroyProgram)       \
  X(nvrtcCompileProgram)       \
  X(nvrtcGetProgramLogSize)    \
  X(nvrtcGetProgramLog)        \
  X(nvrtcGetCUBINSize)         \
  X(nvrtcGetCUBIN)             \
  X(nvrtcGetPTXSize)           \
  X(nvrtcGetPTX)               \
  X(nvrtcGetErrorString)

// Contraction would let two computations of one value round differently.
constexpr std::array kMeaningOptions = {"--std=c++17", "--fmad=false", "--device-as-default-execution-space"};

struct Nvrtc {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_NVRTC_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE
  /// It is null in older releases of NVRTC.
  nvrtcResult (*set_flow_callback)(nvrtcProgram, int (*)(void*, void*), void*) = nullptr;
  int major = 0;
  int minor = 0;
  fs::path folder;
  std::vector<int> architectures;

  Nvrtc() {
    void* library = open_nvrtc();
#define NVF_RESOLVE(name) resolve(library, "NVRTC", #name, name);
    NVF_NVRTC_FUNCTIONS(NVF_RESOLVE)
#undef NVF_RESOLVE
    set_flow_callback = reinterpret_cast<decltype(set_flow_callback)>(dlsym(library, "nvrtcSetFlowCallback"));
    keep_from_signals(library);
    nvrtcVersion(&major, &minor);
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    architectures.resize(count);
    check(nvrtcGetSupportedArchs(architectures.data()));
    // NVIDIA's pip package cannot find its own builtins unless they are loaded already.
    if (Dl_info self; dladdr(reinterpret_cast<void*>(nvrtcVersion), &self) != 0) {
      folder = fs::path(self.dli_fname).parent_path();
      const fs::path builtins = folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
      dlopen(builtins.c_str(), RTLD_NOW);
    }
  }

  void check(nvrtcResult result) const {
    NVF_REQUIRE(result == NVRTC_SUCCESS, "NVRTC: {}", nvrtcGetErrorString(result));
  }

  /// The newest architecture that it knows whose code runs on this one: NVRTC 12.8 knows sm_100, but not sm_103.
  int nearest(int architecture) const {
    int best = 0;
    for (const int known : architectures) {
      // Unlike the others of their generations, these are for Jetson, and their cubins run nowhere else.
      const bool is_for_jetson = known == 72 || known == 87 || known == 101;
      if (known == architecture || (known < architecture && !is_for_jetson)) best = std::max(best, known);
    }
    NVF_REQUIRE(best > 0, "NVRTC {}.{} compiles for sm_{} and later, but this GPU is sm_{}", major, minor,
                std::ranges::min(architectures), architecture);
    return best;
  }

  /// A cubin runs only within its generation. For a later one, the driver compiles the PTX.
  bool makes_cubin_for(int architecture) const { return nearest(architecture) / 10 == architecture / 10; }

  std::vector<std::string> options(int architecture) const {
    std::vector<std::string> flags = {fmt::format("--gpu-architecture=sm_{}", nearest(architecture))};
    flags.insert(flags.end(), kMeaningOptions.begin(), kMeaningOptions.end());
    flags.emplace_back("--ptxas-options=--verbose");
    if (std::pair(major, minor) >= std::pair(12, 4)) flags.emplace_back("--minimal");
    // We keep our own cache, and a hit in NVRTC's would not report registers. That one also starts CUDA.
    if (std::pair(major, minor) >= std::pair(12, 9)) flags.emplace_back("--no-cache");
    return flags;
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

int64_t number_before(std::string_view log, std::string_view unit) {
  const size_t end = log.find(unit);
  if (end == std::string_view::npos) return 0;
  size_t start = end;
  while (start > 0 && std::isdigit(static_cast<unsigned char>(log[start - 1])) != 0) --start;
  return start == end ? 0 : std::stoll(std::string(log.substr(start, end - start)));
}

}  // namespace

std::string nvrtc_toolchain(int architecture) {
  return fmt::format("sm_{} {}", architecture, fmt::join(kMeaningOptions, " "));
}

std::string nvrtc_version() { return fmt::format("{}.{}", nvrtc().major, nvrtc().minor); }

fs::path nvrtc_folder() { return nvrtc().folder; }

Binary compile_cubin(const std::string& source, int architecture, DebugInfo debug, std::string* ptx,
                     const IsAbandoned& is_abandoned) {
  // A kernel that is missing is refused earlier, with the cause. This stops every other route.
  if (environment_lists("NVFUSER_DISABLE", "compile"))
    throw MissingKernel("this needs NVRTC, as the dumps `ptx` and `sass` do, but NVFUSER_DISABLE has `compile`");
  const Nvrtc& api = nvrtc();
  nvrtcProgram program = nullptr;
  const fs::path file = debug == DebugInfo::None ? "kernel.cu" : keep_for_debugging(source, ".cu");
  api.check(api.nvrtcCreateProgram(&program, source.c_str(), file.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram)> owner(&program, api.nvrtcDestroyProgram);
  if (is_abandoned && api.set_flow_callback) {
    const auto cancels = [](void* asked, void*) { return static_cast<int>((*static_cast<IsAbandoned*>(asked))()); };
    api.check(api.set_flow_callback(program, cancels, const_cast<IsAbandoned*>(&is_abandoned)));
  }

  std::vector<std::string> options = api.options(architecture);
  const bool has_wgmma = source.find("wgmma.") != std::string::npos;
  // These instructions are in sm_90a, whose code runs on no later GPU.
  if (has_wgmma || source.find("setmaxnreg.") != std::string::npos) options.front() += 'a';
  if (debug != DebugInfo::None)
    options.emplace_back(debug == DebugInfo::Lines ? "--generate-line-info" : "--device-debug");
  std::vector<const char*> flags;
  flags.reserve(options.size());
  for (const std::string& option : options) flags.push_back(option.c_str());
  const nvrtcResult result = api.nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
  ++stats().nvrtc_compiles;

  size_t bytes = 0;
  api.check(api.nvrtcGetProgramLogSize(program, &bytes));
  std::string log(bytes, '\0');
  api.check(api.nvrtcGetProgramLog(program, log.data()));
  if (result != NVRTC_SUCCESS) {
    throw CompileError(fmt::format("NVRTC {}.{} could not compile a kernel for sm_{} ({}):\n{}\n{}", api.major,
                                   api.minor, architecture, api.nvrtcGetErrorString(result), log.c_str(), source));
  }

  // The kernel would be right but several times slower, and ptxas says so only in such a note.
  if (debug != DebugInfo::Full && is_verifying() && has_wgmma && log.find("(C75") != std::string::npos)
    throw CompileError(fmt::format("ptxas could not pipeline a kernel's wgmma:\n{}\n{}", log.c_str(), source));

  const auto fetch = [&](auto get_size, auto get) {
    api.check(get_size(program, &bytes));
    std::string result(bytes, '\0');
    api.check(get(program, result.data()));
    return result;
  };
  if (ptx) {
    *ptx = fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX);
    ptx->pop_back();  // its terminator
  }
  return {api.makes_cubin_for(architecture) ? fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
                                            : fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
          number_before(std::string_view(log).substr(std::min(log.find("Used "), log.size())), " registers"),
          number_before(log, " bytes spill stores")};
}

}  // namespace nvfuser
