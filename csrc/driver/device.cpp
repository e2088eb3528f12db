#include "driver/device.h"

#include <map>

#include "driver/fixed_kernels.h"
#include "driver/gpu.h"
#include "driver/nvrtc_compiler.h"
#include "kernel/device_library.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// A driver runs the cubins of any release up to the last of its own major version.
std::vector<std::string> runnable_nvrtc_releases() {
  constexpr int kOldestMajor = 12;
  constexpr int kNewestMajor = 13;
  constexpr int kLastMinor = 9;
  static const int driver_major = driver_version() / 1000;
  std::vector<std::string> releases;
  for (int major = driver_major == 0 ? kNewestMajor : driver_major; major >= kOldestMajor; --major) {
    for (int minor = kLastMinor; minor >= 0; --minor) releases.push_back(fmt::format("NVRTC {}.{}", major, minor));
  }
  return releases;
}

}  // namespace

Target Device::target_of(Stream stream) const {
  Target share = planned_target();
  if (stream.sm_count == 0) return share;
  share.sm_count = stream.sm_count;
  share.cluster_size = stream.cluster_size;
  return share;
}

Compiler Device::compiler(DebugInfo debug) const {
  const int architecture = target_.architecture;
  return {[=] { return debug == DebugInfo::None ? nvrtc_toolchain(architecture) : ""; },
          [=](const Source& source, const IsAbandoned& is_abandoned) {
            return compile_cubin(source.text, architecture, debug, nullptr, is_abandoned);
          },
          [] { return "NVRTC " + nvrtc_version(); }, runnable_nvrtc_releases};
}

bool Device::has_built(const std::string& text) {
  return kernels_.peek(text) || is_built(compiler(DebugInfo::None), kir::with_device_library(text));
}

Launcher Device::load(const std::string& /*name*/, const Binary& /*binary*/) const { return nullptr; }

Launcher Device::load_embedded(const std::string& /*name*/, std::string_view /*fatbin*/, Binary& /*binary*/) const {
  return nullptr;
}

std::shared_ptr<const CompiledKernel> Device::kept_or_embedded(const kir::PrintedKernel& kernel) {
  if (auto kept = kernels_.find(kernel.text)) return kept;
  const std::string_view fatbin = embedded_fatbin(kernel.text);
  if (fatbin.empty()) return nullptr;
  CompiledKernel made{kernel.text, kir::with_device_library(kernel.text)};
  made.launch = load_embedded(kernel.name, fatbin, made.binary);
  if (!made.launch) return nullptr;
  return kernels_.insert(kernel.text, std::make_shared<CompiledKernel>(std::move(made)));
}

std::vector<std::shared_ptr<const CompiledKernel>> Device::kernels_for(
    std::span<const kir::PrintedKernel* const> printed, Host& host, DebugInfo debug) {
  const std::string mark(static_cast<size_t>(debug), '!');
  std::map<std::string_view, std::shared_ptr<const CompiledKernel>> by_text;
  std::vector<const kir::PrintedKernel*> missing;
  for (const kir::PrintedKernel* kernel : printed) {
    const auto [entry, is_new] =
        by_text.emplace(kernel->text, mark.empty() ? kept_or_embedded(*kernel) : kernels_.find(mark + kernel->text));
    if (is_new && !entry->second) missing.push_back(kernel);
  }
  if (!missing.empty()) {
    std::vector<Source> sources;
    sources.reserve(missing.size());
    for (const kir::PrintedKernel* kernel : missing)
      sources.push_back({kernel->name, kir::with_device_library(kernel->text)});
    for (size_t i = 0; Binary& binary : binaries_for(compiler(debug), sources, host)) {
      CompiledKernel made{missing[i]->text, std::move(sources[i].text), std::move(binary)};
      made.launch = load(missing[i]->name, made.binary);
      made.encode = tensor_map_encoder();
      by_text[missing[i]->text] =
          kernels_.insert(mark + missing[i]->text, std::make_shared<CompiledKernel>(std::move(made)));
      ++i;
    }
  }
  std::vector<std::shared_ptr<const CompiledKernel>> kernels;
  for (const kir::PrintedKernel* kernel : printed) kernels.push_back(by_text.at(kernel->text));
  return kernels;
}

}  // namespace nvfuser
