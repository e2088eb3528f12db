#include "runtime/device.h"

#include <algorithm>
#include <future>
#include <map>
#include <thread>

#include "ir/require.h"
#include "kernel/device_library.h"
#include "runtime/fixed_kernels.h"
#include "runtime/nvrtc_compiler.h"
#include "runtime/stats.h"

namespace nvfuser {
namespace {

void run_in_parallel(size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < std::min<size_t>(count, std::thread::hardware_concurrency()); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

std::string Device::toolchain() const { return nvrtc_toolchain(target_.architecture); }

Binary Device::compile(const std::string& /*name*/, const std::string& source) const {
  return compile_cubin(source, target_.architecture);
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

Binary Device::cached_or_compiled(const std::string& name, const std::string& source) const {
  const std::string key = toolchain() + '\n' + source;
  if (std::optional<Binary> cached = read_cached(key)) {
    ++stats().disk_cache_hits;
    return std::move(*cached);
  }
  Binary binary = compile(name, source);
  write_cached(key, binary);
  return binary;
}

std::vector<std::shared_ptr<const CompiledKernel>> Device::kernels_for(
    std::span<const kir::PrintedKernel* const> printed, Host& host) {
  std::map<std::string_view, std::shared_ptr<const CompiledKernel>> by_text;
  std::vector<const kir::PrintedKernel*> missing;
  for (const kir::PrintedKernel* kernel : printed) {
    const auto [entry, is_new] = by_text.emplace(kernel->text, kept_or_embedded(*kernel));
    if (is_new && !entry->second) missing.push_back(kernel);
  }
  std::vector<CompiledKernel> made(missing.size());
  if (!missing.empty()) {
    host.while_unlocked([&] {
      run_in_parallel(missing.size(), [&](size_t i) {
        made[i] = {missing[i]->text, kir::with_device_library(missing[i]->text)};
        made[i].binary = cached_or_compiled(missing[i]->name, made[i].source);
      });
    });
  }
  for (size_t i = 0; i < missing.size(); ++i) {
    made[i].launch = load(missing[i]->name, made[i].binary);
    by_text[missing[i]->text] = kernels_.insert(missing[i]->text, std::make_shared<CompiledKernel>(std::move(made[i])));
  }
  std::vector<std::shared_ptr<const CompiledKernel>> kernels;
  for (const kir::PrintedKernel* kernel : printed) kernels.push_back(by_text.at(kernel->text));
  return kernels;
}

}  // namespace nvfuser
