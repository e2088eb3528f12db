#include "driver/nvrtc_compiler.h"

#include <link.h>
#include <nvrtc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <csignal>
#include <map>
#include <memory>
#include <span>

#include "driver/gpu.h"
#include "support/environment.h"
#include "support/paths.h"
#include "support/shared_library.h"
#include "support/stats.h"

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

std::vector<std::string>& candidates() {
  static std::vector<std::string> libraries;
  return libraries;
}

/// The folder of a library, if this process has loaded it.
std::optional<fs::path> folder_of_loaded(const char* name) {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(name, RTLD_LAZY | RTLD_NOLOAD), dlclose);
  const link_map* loaded = nullptr;
  if (!library || dlinfo(library.get(), RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) return std::nullopt;
  return fs::path(loaded->l_name).parent_path();
}

/// A version of NVRTC, and where pip puts it.
struct Release {
  const char* library;
  const char* package;
};

std::vector<std::string> places_to_try() {
  std::array<Release, 2> releases = {
      {{"libnvrtc.so.13", "nvidia/cu13/lib"}, {"libnvrtc.so.12", "nvidia/cuda_nvrtc/lib"}}};
  // The driver is known to run torch's version of CUDA, so that one goes first.
  if (folder_of_loaded("libcudart.so.12")) std::swap(releases[0], releases[1]);
  std::vector<std::string> places = candidates();
  for (const auto& [library, package] : releases) {
    if (folder_of_loaded(library)) places.emplace_back(library);
    for (const char* neighbour : {"libtorch_cpu.so", "libnvfuser_codegen.so"}) {
      if (const std::optional<fs::path> folder = folder_of_loaded(neighbour))
        places.insert(places.end(), {*folder / library, *folder / "../.." / package / library});
    }
    for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR", "CONDA_PREFIX"}) {
      if (const fs::path root = environment_path(variable); !root.empty())
        places.insert(places.end(), {root / "lib64" / library, root / "lib" / library});
    }
    places.emplace_back(library);
    places.push_back(fs::path("/usr/local/cuda/lib64") / library);
  }
  return places;
}

int major_version_of(void* library) {
  decltype(&nvrtcVersion) get_version = nullptr;
  resolve(library, "NVRTC", "nvrtcVersion", get_version);
  int major = 0;
  int minor = 0;
  get_version(&major, &minor);
  return major;
}

void* open_library() {
  // A driver runs the cubins of any release up to the last of its own major version.
  const int driver_major = driver_version() / 1000;
  std::vector<std::string> tried = places_to_try();
  for (std::string& path : tried) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) continue;
    if (driver_major == 0 || major_version_of(library) <= driver_major) return library;
    path += fmt::format(" (too new for the driver, which runs CUDA {})", driver_major);
    dlclose(library);
  }
  fail("NVRTC was not found: install it with `pip install nvidia-cuda-nvrtc{}`, or set CUDA_HOME. Tried {}",
       driver_major == 12 ? "-cu12" : "", fmt::join(tried, ", "));
}

/// In its first compile NVRTC takes over SIGINT and SIGTERM, with a handler that calls exit, and afterwards restores
/// the process's handlers without their flags. No option stops that, so its calls of `signal` are sent elsewhere.
void keep_from_signals(void* library) {
  const link_map* loaded = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) return;
  std::map<int64_t, uintptr_t> table;
  for (const Elf64_Dyn* entry = loaded->l_ld; entry->d_tag != DT_NULL; ++entry) table[entry->d_tag] = entry->d_un.d_val;
  // NOLINTBEGIN(performance-no-int-to-ptr)
  // Some loaders relocate the table, and some do not.
  const auto address = [&](uintptr_t value) {
    return reinterpret_cast<void*>(value < loaded->l_addr ? loaded->l_addr + value : value);
  };
  const auto* symbols = static_cast<const Elf64_Sym*>(address(table[DT_SYMTAB]));
  const auto* names = static_cast<const char*>(address(table[DT_STRTAB]));
  const auto* imports = static_cast<const Elf64_Rela*>(address(table[DT_JMPREL]));
  for (const Elf64_Rela& import : std::span(imports, table[DT_PLTRELSZ] / sizeof(Elf64_Rela))) {
    if (std::string_view(names + symbols[ELF64_R_SYM(import.r_info)].st_name) != "signal") continue;
    const uintptr_t slot = loaded->l_addr + import.r_offset;
    if (mprotect(reinterpret_cast<void*>(slot - slot % getpagesize()), 1, PROT_READ | PROT_WRITE) != 0) return;
    *reinterpret_cast<sighandler_t (**)(int, sighandler_t)>(slot) = [](int, sighandler_t) { return SIG_DFL; };
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

struct Nvrtc {
#define NVF_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  NVF_NVRTC_FUNCTIONS(NVF_DECLARE)
#undef NVF_DECLARE
  /// Null in older releases.
  nvrtcResult (*set_flow_callback)(nvrtcProgram, int (*)(void*, void*), void*) = nullptr;
  int major = 0;
  int minor = 0;
  fs::path folder;
  std::vector<int> architectures;

  Nvrtc() {
    void* library = open_library();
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
    // Contraction would let two computations of one value round differently.
    std::vector<std::string> flags = {fmt::format("--gpu-architecture=sm_{}", nearest(architecture)), "--std=c++17",
                                      "--fmad=false", "--device-as-default-execution-space",
                                      "--ptxas-options=--verbose"};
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

void set_nvrtc_candidates(std::vector<std::string> libraries) { candidates() = std::move(libraries); }

std::string nvrtc_toolchain(int architecture) {
  return fmt::format("NVRTC {}.{} {}{}", nvrtc().major, nvrtc().minor, fmt::join(nvrtc().options(architecture), " "),
                     nvrtc().makes_cubin_for(architecture) ? "" : " as PTX");
}

std::string nvrtc_version() { return fmt::format("{}.{}", nvrtc().major, nvrtc().minor); }

fs::path nvrtc_folder() { return nvrtc().folder; }

Binary compile_cubin(const std::string& source, int architecture, DebugInfo debug, std::string* ptx,
                     const IsAbandoned& is_abandoned) {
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
          number_before(log, " registers"), number_before(log, " bytes spill stores")};
}

}  // namespace nvfuser
