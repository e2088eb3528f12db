#pragma once

#include "runtime/executor.h"

namespace nvfuser {

/// Runs a fusion, planning and compiling its kernels for each new signature of inputs.
class FusionExecutorCache {
 public:
  /// Later changes to the fusion are not seen. Without `auto_schedule`, it runs as in a KernelExecutor.
  explicit FusionExecutorCache(std::unique_ptr<Fusion> fusion, int64_t /*fusion_id*/ = 0, bool auto_schedule = true)
      : fusion_(std::move(fusion)),
        executor_(fusion_ ? *fusion_ : throw Error("FusionExecutorCache: expected a fusion, but got null"),
                  auto_schedule, {}, {}, detail::AtenHost::instance()) {}

  /// `selected_device` is a CUDA ordinal, or -1 for the CPU. Tensors must be there; without any, results are made
  /// there.
  OutputTensors runFusionWithInputs(const KernelArgumentHolder& inputs,
                                    std::optional<DataType> forced_index_type = std::nullopt,
                                    std::optional<int> selected_device = std::nullopt) const {
    return OutputTensors(executor_.run(inputs, {}, {}, CompileParams{forced_index_type}, selected_device));
  }

  const Fusion* fusion() const { return fusion_.get(); }
  /// The CUDA of the kernels that the latest call ran.
  std::string getMostRecentCode() const { return executor_.lastCode(); }

 private:
  std::unique_ptr<Fusion> fusion_;
  HostExecutor executor_;
};

}  // namespace nvfuser
