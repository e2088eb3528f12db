#include "executor/executor_cache.h"

#include <algorithm>
#include <array>

namespace nvfuser {
namespace {

constexpr std::array kSwitches = {std::pair(&CallOptions::hardware_math, &Options::hardware_math),
                                  std::pair(&CallOptions::fma, &Options::fma),
                                  std::pair(&CallOptions::early_starts, &Options::early_starts),
                                  std::pair(&CallOptions::fuse_matmul, &Options::fuse_matmul),
                                  std::pair(&CallOptions::matmul_expr_eval, &Options::matmul_expr_eval),
                                  std::pair(&CallOptions::autotune, &Options::autotune),
                                  std::pair(&CallOptions::kernel_lineinfo, &Options::kernel_lineinfo),
                                  std::pair(&CallOptions::kernel_debug, &Options::kernel_debug)};

/// Drops what `options` has already, so that calls which mean the same share an executor.
CallOptions changes_to(const Options& options, CallOptions call) {
  for (const auto& [asked, present] : kSwitches) {
    if (call.*asked == options.*present) (call.*asked).reset();
  }
  if (call.compile_params == options.compile_params) call.compile_params = {};
  return call;
}

}  // namespace

ExecutorCache::ExecutorCache(const Fusion& fusion, Options options, Completion complete)
    : options_(std::move(options)), complete_(std::move(complete)), usual_(fusion, completed(fusion, {})) {}

Executor& ExecutorCache::select(const CallOptions& call) {
  const CallOptions changes = changes_to(options_, call);
  Executor& executor = changes == CallOptions() ? usual_ : variant_for(changes);
  latest_.store(&executor, std::memory_order_release);
  return executor;
}

Options ExecutorCache::completed(const Fusion& fusion, const CallOptions& changes) const {
  Options options = options_;
  for (const auto& [asked, present] : kSwitches) options.*present = (changes.*asked).value_or(options.*present);
  if (changes.compile_params != CompileParams()) options.compile_params = changes.compile_params;
  return complete_ ? complete_(fusion, options) : options;
}

Executor& ExecutorCache::variant_for(const CallOptions& changes) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(variants_, changes, &Variant::changes);
  if (found != variants_.end()) return *found->executor;
  const Fusion& fusion = usual_.fusion();
  variants_.push_back({changes, std::make_unique<Executor>(fusion, completed(fusion, changes))});
  return *variants_.back().executor;
}

}  // namespace nvfuser
