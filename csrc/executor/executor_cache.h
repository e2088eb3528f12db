#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "executor/executor.h"

namespace nvfuser {

/// What one call may change of the options. A field that is left at its default changes nothing.
struct CallOptions {
  std::optional<bool> hardware_math;
  std::optional<bool> fma;
  std::optional<bool> early_starts;
  std::optional<bool> fuse_matmul;
  std::optional<bool> matmul_expr_eval;
  std::optional<bool> autotune;
  std::optional<bool> kernel_lineinfo;
  std::optional<bool> kernel_debug;
  CompileParams compile_params;

  bool operator==(const CallOptions&) const = default;
};

/// An Executor of one fusion for each set of options that its calls have brought. Threads may share it.
class ExecutorCache {
 public:
  /// Completes a call's options with what the fusion itself asks for, such as its schedule.
  using Completion = std::function<Options(const Fusion&, Options)>;

  ExecutorCache(const Fusion& fusion, Options options, Completion complete = nullptr);

  /// The executor of calls that change no option.
  Executor& usual() { return usual_; }
  /// The executor for a call, which lives as long as the cache does.
  Executor& select(const CallOptions& call);
  /// What the executor that was last selected ran last, or null.
  std::shared_ptr<const Program> last_program() const { return latest_.load()->last_program(); }

 private:
  struct Variant {
    CallOptions changes;
    std::unique_ptr<Executor> executor;
  };

  Options completed(const Fusion& fusion, const CallOptions& changes) const;
  Executor& variant_for(const CallOptions& changes);

  Options options_;
  Completion complete_;
  Executor usual_;
  std::atomic<Executor*> latest_ = &usual_;
  std::mutex mutex_;
  std::vector<Variant> variants_;
};

}  // namespace nvfuser
