#include "driver/nvrtc_search.h"

#include <link.h>
#include <nvrtc.h>

#include <array>
#include <memory>

#include "driver/gpu.h"
#include "support/environment.h"
#include "support/paths.h"
#include "support/require.h"
#include "support/shared_library.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

std::vector<std::string>& package_folders() {
  static std::vector<std::string> folders;
  return folders;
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
  std::vector<std::string> places;
  // What came with torch or from pip goes before any release on the system.
  for (const auto& [library, package] : releases) {
    if (folder_of_loaded(library)) places.emplace_back(library);
    for (const char* neighbour : {"libtorch_cpu.so", "libnvfuser_codegen.so"}) {
      if (const std::optional<fs::path> folder = folder_of_loaded(neighbour))
        places.insert(places.end(), {*folder / library, *folder / "../.." / package / library});
    }
    for (const std::string& folder : package_folders()) {
      const fs::path path = fs::path(folder) / package / library;
      if (std::error_code ignored; fs::exists(path, ignored)) places.push_back(path);
    }
  }
  for (const auto& [library, package] : releases) {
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

}  // namespace

void set_package_folders(std::vector<std::string> folders) { package_folders() = std::move(folders); }

void* open_nvrtc() {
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

}  // namespace nvfuser
