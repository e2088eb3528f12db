#pragma once

#include <mutex>

#include "runtime/executor.h"

namespace nvfuser {

/// Runs a fusion, planning and compiling its kernels for each new signature of inputs.
class FusionExecutorCache {
 public:
  /// Without `auto_schedule`, it runs as in a KernelExecutor.
  explicit FusionExecutorCache(std::unique_ptr<Fusion> fusion, int64_t /*fusion_id*/ = 0, bool auto_schedule = true)
      : state_(std::make_unique<State>()) {
    if (!fusion) throw Error("FusionExecutorCache: expected a fusion, but got null");
    state_->fusion = std::move(fusion);
    state_->auto_schedule = auto_schedule;
  }

  /// `selected_device` is a CUDA ordinal, or -1 for the CPU. Tensors must be there; without any, results are made
  /// there.
  OutputTensors runFusionWithInputs(const KernelArgumentHolder& inputs,
                                    std::optional<DataType> forced_index_type = std::nullopt,
                                    std::optional<int> selected_device = std::nullopt) const {
    return detail::runGuarded(executor(), inputs, {}, {}, CompileParams{forced_index_type}, selected_device);
  }

  /// The first run copies it, so later changes are not seen.
  Fusion* fusion() const { return state().fusion.get(); }
  /// The CUDA of the kernels that the latest call ran.
  std::string getMostRecentCode() const { return executor().lastCode(); }

 private:
  struct State {
    std::unique_ptr<Fusion> fusion;
    bool auto_schedule = true;
    std::mutex mutex;
    std::optional<HostExecutor> executor;
  };

  State& state() const {
    if (!state_) throw Error("FusionExecutorCache: this one has been moved from");
    return *state_;
  }

  const HostExecutor& executor() const {
    State& own = state();
    const std::scoped_lock lock(own.mutex);
    if (!own.executor)
      own.executor.emplace(*own.fusion, own.auto_schedule, LaunchParams(), CompileParams(),
                           detail::AtenHost::instance());
    return *own.executor;
  }

  std::unique_ptr<State> state_;
};

}  // namespace nvfuser
