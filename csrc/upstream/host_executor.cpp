#include "upstream/host_executor.h"

#include <algorithm>
#include <iostream>

#include "driver/described_arguments.h"
#include "driver/gpu.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "executor/given_outputs.h"
#include "support/require.h"
#include "upstream/heuristics.h"

namespace nvfuser {
namespace {

int device_without_inputs(const KernelArgumentHolder& outputs, TensorHost& host) {
  const DescribedArguments described(outputs, "output");
  const std::span<const Argument> given = described.values();
  return !given.empty() && given[0].is_tensor ? given[0].device : host.default_device();
}

Device& device_for(const Executor& executor, std::span<const Argument> inputs, const KernelArgumentHolder& outputs,
                   std::optional<int> requested, TensorHost& host) {
  std::optional<int> index = executor.device_of(inputs, requested);
  if (!index) index = requested ? *requested : device_without_inputs(outputs, host);
  return index == Argument::kCpu ? emulator::device() : gpu(*index);
}

std::shared_ptr<const Program> prepare(Executor& executor, std::span<const Argument> inputs,
                                       const LaunchParams& constraints, Device& device, Host& host) {
  const bool will_dump = !executor.options().dump.empty() && !executor.program_for(inputs, device, host);
  std::shared_ptr<const Program> program = executor.prepare(inputs, device, host);
  if (will_dump) std::cout << program->dump_text << std::flush;
  check_launch(executor.fusion(), *program, constraints);
  return program;
}

}  // namespace

/// An Executor for each set of compile parameters that calls have brought.
class HostExecutor::Variants {
 public:
  Variants(const Fusion& fusion, bool auto_schedule, const CompileParams& usual)
      : auto_schedule_(auto_schedule), last_(add(fusion, usual)) {}

  Executor& select(const CompileParams& params) {
    const std::scoped_lock lock(mutex_);
    const auto found =
        params == CompileParams() ? variants_.begin() : std::ranges::find(variants_, params, &Variant::params);
    last_ = found == variants_.end() ? add(variants_.front().executor->fusion(), params) : found->executor.get();
    return *last_;
  }

  std::shared_ptr<const Program> last_program() {
    const std::scoped_lock lock(mutex_);
    return last_->last_program();
  }

 private:
  struct Variant {
    CompileParams params;
    std::unique_ptr<Executor> executor;
  };

  Executor* add(const Fusion& fusion, const CompileParams& params) {
    Options options = Options::from_environment();
    options.compile_params = params;
    if (!auto_schedule_) options = options_as_scheduled(fusion, options);
    variants_.push_back({params, std::make_unique<Executor>(fusion, options)});
    return variants_.back().executor.get();
  }

  bool auto_schedule_;
  std::mutex mutex_;
  std::vector<Variant> variants_;
  Executor* last_;
};

HostExecutor::HostExecutor(const Fusion& fusion, bool auto_schedule, const LaunchParams& constraints,
                           const CompileParams& compile_params, TensorHost& host)
    : variants_(std::make_shared<Variants>(fusion, auto_schedule, compile_params)),
      constraints_(constraints),
      host_(&host) {}

void HostExecutor::compile(const KernelArgumentHolder& inputs) const {
  const DescribedArguments described(inputs);
  Executor& executor = variants_->select({});
  prepare(executor, described.values(), constraints_, device_for(executor, described.values(), {}, {}, *host_), *host_);
}

std::vector<HostTensor> HostExecutor::run(const KernelArgumentHolder& inputs, const KernelArgumentHolder& outputs,
                                          const LaunchParams& constraints, const CompileParams& compile_params,
                                          std::optional<int> device) const {
  const DescribedArguments described(inputs);
  const std::span<const Argument> arguments = described.values();
  const LaunchParams none;
  const LaunchParams& launch = constraints == none ? constraints_ : constraints;
  Executor& executor = variants_->select(compile_params);
  Device& place = device_for(executor, arguments, outputs, device, *host_);
  if (outputs.empty() && launch == none && executor.options().dump.empty())
    return executor.execute(arguments, place, *host_);

  const std::shared_ptr<const Program> program = prepare(executor, arguments, launch, place, *host_);
  if (outputs.empty()) return executor.execute(arguments, place, *host_);
  GivenOutputs given(*program, arguments, outputs, place.index(), *host_);
  return given.fill(executor.execute(arguments, place, given));
}

std::string HostExecutor::lastCode() const {
  const std::shared_ptr<const Program> program = variants_->last_program();
  NVF_REQUIRE(program, "there is no kernel yet: compile or run the fusion with inputs first");
  std::string code;
  for (const Program::Kernel& kernel : program->kernels) code += (code.empty() ? "" : "\n") + kernel.compiled->text;
  return code;
}

}  // namespace nvfuser
