#pragma once

#include "aten/arguments.h"
#include "aten/gradients.h"

namespace nvfuser {

/// Runs a fusion as it has been scheduled: by hand, or by SchedulerEntry::scheduleWith.
class KernelExecutor {
 public:
  /// Copies the fusion. Its kernel is compiled now if there are inputs, and again for any that need another.
  /// The constraints and parameters hold for every run that brings none of its own.
  void compile(const Fusion* fusion, const KernelArgumentHolder& inputs = {}, const LaunchParams& constraints = {},
               const CompileParams& compile_params = {}) {
    if (!fusion) throw Error("KernelExecutor::compile: expected a fusion, but got null");
    HostExecutor executor(*fusion, false, constraints, compile_params, detail::AtenHost::instance());
    if (!inputs.empty() || fusion->inputs().empty()) executor.compile(inputs);
    executor_ = std::make_shared<const HostExecutor>(std::move(executor));
  }

  bool isCompiled() const { return executor_ != nullptr; }

  /// `outputs` is empty, or has a tensor for each result, which is then filled and returned.
  OutputTensors run(const KernelArgumentHolder& inputs, const KernelArgumentHolder& outputs = {},
                    const LaunchParams& constraints = {}, const CompileParams& compile_params = {}) const {
    return detail::runGuarded(compiled("run"), inputs, outputs, constraints, compile_params, std::nullopt);
  }
  // It is a template, so that `run(inputs, {})` is not ambiguous.
  template <class = void>
  OutputTensors run(const KernelArgumentHolder& inputs, const LaunchParams& constraints,
                    const CompileParams& compile_params = {}) const {
    return run(inputs, KernelArgumentHolder(), constraints, compile_params);
  }

  /// The CUDA of the kernel that was last compiled or run.
  std::string kernelString() const { return compiled("kernelString").lastCode(); }

 private:
  const HostExecutor& compiled(const char* method) const {
    if (!executor_) throw Error(std::string("KernelExecutor::") + method + ": call compile first");
    return *executor_;
  }

  std::shared_ptr<const HostExecutor> executor_;
};

}  // namespace nvfuser
