#include "compiler/compile.h"

#include <utility>

#include "compiler/assemble.h"
#include "compiler/tuner.h"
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

}  // namespace

Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Stream stream, Host& host) {
  Target target = options.target.value_or(device.target_of(stream));
  target.allows_early_starts = options.early_starts;
  const double start = Period::now();
  Options current = options;
  current.is_deterministic |= host.is_deterministic();
  const Loader loader{fusion, arguments, target, device, host};
  Draft made = current.autotune ? tuned_draft(loader, current, stream) : loader.loaded_draft(current);

  Dump dump(options.dump);
  dump.add(Dump::Stage::Fusion, [&] { return fusion.toString(); });
  if (options.auto_schedule) dump.add(Dump::Stage::Graph, [&] { return made.fusion.graph.to_string(); });
  for (const Draft::Step& step : made.steps) {
    if (!step.loop_ir.empty()) dump.add(Dump::Stage::LoopIr, [&] { return step.loop_ir; });
  }
  Program program = assemble(std::move(made), !options.auto_schedule);
  check_shared_memory(fusion, program);
  program.bytes_per_second = target.bytes_per_second;
  program.compiling = {start, Period::now()};
  dump.finish(program, arguments, target);
  return program;
}

}  // namespace nvfuser
