#include "compiler/compile.h"

#include <algorithm>
#include <utility>

#include "compiler/assemble.h"
#include "compiler/pipeline.h"
#include "explain/dump.h"
#include "explain/explain.h"
#include "support/require.h"

namespace nvfuser {
namespace {

void check_grid(const Program::Kernel& kernel) {
  const auto [x, y, z] = kernel.printed.launch.grid;
  NVF_REQUIRE(
      x <= INT32_MAX && std::max(y, z) <= kMostGridY,
      "the tensors are too large: a kernel would need a grid of {} x {} x {} blocks, but the most is {} x {} x {}", x,
      y, z, INT32_MAX, kMostGridY, kMostGridY);
}

/// Compiles and loads the kernels that are still text.
void load_kernels(Draft& made, Device& device, Host& host, DebugInfo debug) {
  std::vector<Program::Kernel*> kernels;
  std::vector<const kir::PrintedKernel*> printed;
  for (Draft::Step& step : made.steps) {
    if (!step.kernel || step.kernel->compiled) continue;
    check_grid(*step.kernel);
    printed.push_back(&kernels.emplace_back(&*step.kernel)->printed);
  }
  for (size_t i = 0; auto& compiled : device.kernels_for(printed, host, debug)) {
    kernels[i]->compiled = std::move(compiled);
    std::string().swap(kernels[i++]->printed.text);  // every signature would hold a copy
  }
}

/// Returns the registers that a planned kernel needs, if it has spilled and could have more, and otherwise 0.
int64_t registers_wanted(const Draft::Step& step, int64_t most_registers) {
  if (!step.kernel || !step.constraints) return 0;
  const Binary& binary = step.kernel->compiled->binary;
  if (binary.spill_bytes == 0 || binary.registers >= most_registers) return 0;
  return std::min(round_up(binary.registers + binary.spill_bytes / 4 + 1, 8), most_registers);
}

/// The number of blocks that keep partial sums is part of the graph, and must match how many the GPU holds at once.
/// So giving them more registers takes a new graph.
bool needs_new_graph(const Draft& made, const Options& options) {
  return !options.constraints.has_register_pressure && std::ranges::any_of(made.steps, [&](const Draft::Step& step) {
    const bool has_partial_sums =
        step.kernel && step.kernel->kind && step.kernel->kind->family == Family::InnerOuterReduction;
    return has_partial_sums && registers_wanted(step, options.compile_params.maxrregcount) > 0;
  });
}

/// Plans each kernel that has spilled again, with more registers. Returns whether there was any.
bool replan_spills(Draft& made, const Options& options, const Target& target) {
  bool has_replanned = false;
  for (Draft::Step& step : std::exchange(made.steps, {})) {
    Constraints constraints = step.constraints.value_or(Constraints());
    constraints.least_registers = registers_wanted(step, options.compile_params.maxrregcount);
    if (constraints.least_registers == 0) {
      made.steps.push_back(std::move(step));
      continue;
    }
    std::ranges::move(write_kernels(made.fusion, step.segments, options, target, constraints),
                      std::back_inserter(made.steps));
    has_replanned = true;
  }
  return has_replanned;
}

Program assemble(Draft made, bool is_by_hand) {
  auto& [graph, parts, argument_count, choices] = made.fusion;
  Assembler assembler(graph, parts.is_stored, argument_count);
  std::vector<std::vector<Segment>> by_step;
  for (Draft::Step& step : made.steps) {
    std::vector<Segment>& segments = by_step.emplace_back();
    for (const size_t position : step.segments) segments.push_back(std::move(parts.segments[position]));
    step.kernel ? assembler.add_kernel(segments, std::move(*step.kernel)) : assembler.add_library_call(segments[0]);
  }
  Program program = std::move(assembler).finish();
  program.origins = std::make_shared<Origins>(Origins{std::move(graph), std::move(by_step), is_by_hand});
  return program;
}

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
  constexpr int kMostAttempts = 4;
  Target target = options.target.value_or(device.target_of(stream));
  target.allows_early_starts = options.early_starts;
  const double start = Period::now();
  Options current = options;
  current.is_deterministic |= host.is_deterministic();
  Draft made = draft(fusion, arguments, current, target);
  for (int attempt = 1;; ++attempt) {
    load_kernels(made, device, host, options.debug_info());
    // Unoptimised code spills whatever the plan.
    if (attempt == kMostAttempts || options.kernel_debug) break;
    if (needs_new_graph(made, current)) {
      current.constraints.has_register_pressure = true;
      made = draft(fusion, arguments, current, target);
    } else if (!replan_spills(made, current, target)) {
      break;
    }
  }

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
