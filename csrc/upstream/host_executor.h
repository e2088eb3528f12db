#pragma once

#include "driver/kernel_arguments.h"
#include "executor/gradient_sources.h"
#include "ir/fusion.h"

namespace nvfuser {

/// The half of KernelExecutor and FusionExecutorCache that does not depend on the type of their tensors.
/// CPU tensors run on the emulator. Threads may share one, and copies share their kernels.
class HostExecutor {
 public:
  /// Copies the fusion. Without `auto_schedule`, it runs as it has been scheduled.
  HostExecutor(const Fusion& fusion, bool auto_schedule, const LaunchParams& constraints,
               const CompileParams& compile_params, TensorHost& host);

  /// Compiles for inputs like these, without running.
  void compile(const KernelArgumentHolder& inputs) const;
  /// `outputs` is empty, or has a tensor for each result, which is then filled and returned.
  /// Parameters that are left at their defaults stand for the constructor's.
  std::vector<HostTensor> run(const KernelArgumentHolder& inputs, const KernelArgumentHolder& outputs,
                              const LaunchParams& constraints, const CompileParams& compile_params,
                              std::optional<int> device) const;
  const GradientSources& gradientSources() const;
  /// The CUDA of the kernels that were last compiled or run.
  std::string lastCode() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
  LaunchParams constraints_;
  TensorHost* host_;
};

}  // namespace nvfuser
