#include "compiler/compile.h"

#include <utility>

#include "compiler/assemble.h"
#include "compiler/tuner.h"
#include "driver/kernel_packs.h"
#include "explain/dump.h"
#include "explain/explain.h"
#include "support/require.h"

namespace nvfuser {
namespace {

void check_shared_memory(const Fusion& fusion, const Program& program) {
  const int64_t expected = fusion.expectedDynamicSmemBytes();
  for (const Program::Kernel& kernel : program.kernels) {
    NVF_REQUIRE(expected < 0 || kernel.printed.shared_bytes == expected,
                "expectedDynamicSmemBytes is {}, but the kernel {} takes {} bytes of dynamic shared memory", expected,
                kernel.printed.name, kernel.printed.shared_bytes);
  }
}

std::string described(const Argument& argument) {
  if (!argument.is_tensor) return "a number";
  const std::string alignment =
      argument.alignment() < Node::kVectorBytes ? fmt::format(" aligned to {} bytes", argument.alignment()) : "";
  return fmt::format("{}[{}] with strides [{}]{}", argument.dtype, fmt::join(argument.sizes, ", "),
                     fmt::join(argument.strides, ", "), alignment);
}

Draft loaded_draft(const Loader& loader, const Options& options, Stream stream) {
  try {
    return options.autotune ? tuned_draft(loader, options, stream) : loader.loaded_draft(options);
  } catch (const MissingKernel& error) {
    constexpr size_t kMostShown = 12;
    std::string inputs;
    for (const Argument& argument : loader.arguments.first(std::min(loader.arguments.size(), kMostShown)))
      inputs += "\n  " + described(argument);
    if (loader.arguments.size() > kMostShown)
      inputs += fmt::format("\n  and {} more", loader.arguments.size() - kMostShown);
    throw MissingKernel(fmt::format("{}\nIt was planned for {} SMs and {} GB/s, and for a fusion with {}", error.what(),
                                    loader.target.sm_count, loader.target.bytes_per_second / 1'000'000'000,
                                    inputs.empty() ? "no inputs." : "these inputs:" + inputs));
  }
}

void warn_of_other_target(const Device& device, Host& host) {
  static std::atomic_flag has_warned;
  const int64_t planned = device.planned_target().sm_count;
  if (planned == device.target().sm_count || has_warned.test_and_set()) return;
  host.log(LogLevel::Warning,
           fmt::format("kernels are planned for {} SMs, as the kernel pack was built, but cuda:{} has {}; a pack built "
                       "for this model of GPU may be quicker",
                       planned, device.index(), device.target().sm_count));
}

}  // namespace

Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Stream stream, Host& host) {
  Target target = options.target.value_or(device.target_of(stream));
  target.allows_early_starts = options.early_starts;
  const double start = Period::now();
  Options current = options;
  current.is_deterministic |= host.is_deterministic();
  if (!loaded_packs().empty() || !device.why_no_compiling().empty())
    current.is_built = [&](const std::string& text) { return device.has_built(text); };
  if (device.index() != Argument::kCpu && !options.target) note_used(device.planned_target());
  warn_of_other_target(device, host);
  Draft made = loaded_draft({fusion, arguments, target, device, host}, current, stream);

  Dump dump(options.dump);
  dump.add(Dump::Stage::Fusion, [&] { return fusion.toString(); });
  if (options.auto_schedule) dump.add(Dump::Stage::Graph, [&] { return made.fusion.graph.to_string(); });
  for (const Draft::Step& step : made.steps) {
    if (!step.loop_ir.empty()) dump.add(Dump::Stage::LoopIr, [&] { return step.loop_ir; });
  }
  Program program = assemble(std::move(made), !options.auto_schedule);
  check_shared_memory(fusion, program);
  // A floor is that of the real GPU, whichever a pack was planned for.
  program.bytes_per_second = options.target.value_or(device.target()).bytes_per_second;
  program.compiling = {start, Period::now()};
  dump.finish(program, arguments, target);
  return program;
}

}  // namespace nvfuser
