#include "upstream/host_executor.h"

#include <algorithm>
#include <iostream>

#include "driver/described_arguments.h"
#include "executor/devices.h"
#include "executor/executor_cache.h"
#include "executor/given_outputs.h"
#include "support/require.h"
#include "upstream/applied_schedule.h"
#include "upstream/launch_check.h"

namespace nvfuser {
namespace {

int device_without_inputs(const KernelArgumentHolder& outputs, TensorHost& host) {
  const DescribedArguments described(outputs, "output");
  const std::span<const Argument> given = described.values();
  return !given.empty() && given[0].is_tensor ? given[0].device : host.default_device();
}

Device& device_for(const Executor& executor, std::span<const Argument> inputs, const KernelArgumentHolder& outputs,
                   std::optional<int> requested, TensorHost& host) {
  if (!requested) requested = executor.options().compile_params.device;
  std::optional<int> index = executor.device_of(inputs, requested);
  if (!index) index = requested ? *requested : device_without_inputs(outputs, host);
  return device_at(*index);
}

std::shared_ptr<const Program> prepare(Executor& executor, std::span<const Argument> inputs,
                                       const LaunchParams& constraints, Device& device, Host& host) {
  const bool will_dump = !executor.options().dump.empty() && !executor.program_for(inputs, device, host);
  std::shared_ptr<const Program> program = executor.prepare(inputs, device, host);
  if (will_dump) std::cout << program->dump_text << std::flush;
  check_launch(executor.fusion(), *program, constraints);
  return program;
}

Options options_with(const CompileParams& compile_params) {
  Options options = Options::from_environment();
  options.compile_params = compile_params;
  return options;
}

}  // namespace

struct HostExecutor::Shared {
  Shared(const Fusion& fusion, bool auto_schedule, const CompileParams& compile_params)
      : executors(fusion, options_with(compile_params), auto_schedule ? nullptr : &options_as_scheduled) {}

  ExecutorCache executors;
  std::once_flag has_sources;
  GradientSources sources;
};

HostExecutor::HostExecutor(const Fusion& fusion, bool auto_schedule, const LaunchParams& constraints,
                           const CompileParams& compile_params, TensorHost& host)
    : shared_(std::make_shared<Shared>(fusion, auto_schedule, compile_params)),
      constraints_(constraints),
      host_(&host) {}

void HostExecutor::compile(const KernelArgumentHolder& inputs) const {
  const DescribedArguments described(inputs);
  Executor& executor = shared_->executors.select({});
  prepare(executor, described.values(), constraints_, device_for(executor, described.values(), {}, {}, *host_), *host_);
}

std::vector<HostTensor> HostExecutor::run(const KernelArgumentHolder& inputs, const KernelArgumentHolder& outputs,
                                          const LaunchParams& constraints, const CompileParams& compile_params,
                                          std::optional<int> device) const {
  const DescribedArguments described(inputs);
  const std::span<const Argument> arguments = described.values();
  const LaunchParams none;
  const LaunchParams& launch = constraints == none ? constraints_ : constraints;
  Executor& executor = shared_->executors.select({.compile_params = compile_params});
  Device& place = device_for(executor, arguments, outputs, device, *host_);
  if (outputs.empty() && launch == none && executor.options().dump.empty())
    return executor.execute(arguments, place, *host_);

  const std::shared_ptr<const Program> program = prepare(executor, arguments, launch, place, *host_);
  if (outputs.empty()) return executor.execute(arguments, place, *host_);
  GivenOutputs given(*program, arguments, outputs, place.index(), *host_);
  return given.fill(executor.execute(arguments, place, given));
}

const GradientSources& HostExecutor::gradientSources() const {
  std::call_once(shared_->has_sources,
                 [&] { shared_->sources = gradient_sources(shared_->executors.usual().fusion()); });
  return shared_->sources;
}

std::string HostExecutor::lastCode() const {
  const std::shared_ptr<const Program> program = shared_->executors.last_program();
  NVF_REQUIRE(program, "there is no kernel yet: compile or run the fusion with inputs first");
  std::string code;
  for (const Program::Kernel& kernel : program->kernels) code += (code.empty() ? "" : "\n") + kernel.compiled->text;
  return code;
}

}  // namespace nvfuser
