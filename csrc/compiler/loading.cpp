#include "compiler/loading.h"

#include <algorithm>
#include <utility>

#include "support/require.h"

namespace nvfuser {
namespace {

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

/// Pads a kernel's shared memory if it would crowd the SMs, until none has room for more than its share.
void spread_evenly(Program::Kernel& kernel, const Target& target) {
  const kir::LaunchShape& launch = kernel.printed.launch;
  if (!launch.uses_dependent_launch || launch.launches > 1) return;
  const int64_t blocks = launch.grid[0] * launch.grid[1] * launch.grid[2];
  const int64_t registers = round_up(std::max<int64_t>(kernel.compiled->binary.registers, 1), 8);
  int64_t room = target.blocks_per_sm_with(registers, launch.threads);
  while (room > 1 && kernel.printed.shared_bytes > target.shared_bytes_for_each(room)) --room;
  // Clusters cannot be dealt out exactly, and one too many would be a second wave.
  const int64_t share = ceil_div(blocks + (launch.cluster > 1 ? blocks / 8 : 0), target.sm_count);
  if (!target.is_crowded_by(blocks, room) || share >= room) return;
  kernel.printed.shared_bytes = target.shared_bytes_for_each(share + 1) + kSharedGrain;
  kernel.description += fmt::format("; its shared memory is padded, so that an SM takes at most {} blocks", share);
}

}  // namespace

bool fits_grid(const Program::Kernel& kernel) {
  const auto [x, y, z] = kernel.printed.launch.grid;
  return x <= INT32_MAX && std::max(y, z) <= kMostGridY;
}

void Loader::load(std::span<Draft::Step* const> steps, const Options& options) const {
  std::vector<Draft::Step*> missing;
  std::vector<const kir::PrintedKernel*> printed;
  for (Draft::Step* step : steps) {
    if (!step->kernel || step->kernel->compiled) continue;
    NVF_REQUIRE(fits_grid(*step->kernel),
                "the tensors are too large: a kernel would need a grid of {} blocks, but the most is {} x {} x {}",
                fmt::join(step->kernel->printed.launch.grid, " x "), INT32_MAX, kMostGridY, kMostGridY);
    printed.push_back(&step->kernel->printed);
    missing.push_back(step);
  }
  for (size_t i = 0; auto& compiled : device.kernels_for(printed, host, options.debug_info())) {
    Draft::Step& step = *missing[i++];
    if (!step.kernel) NVF_UNREACHABLE();
    step.kernel->compiled = std::move(compiled);
    std::string().swap(step.kernel->printed.text);  // every signature would hold a copy
    if (step.may_pad && fusion.expectedDynamicSmemBytes() < 0) spread_evenly(*step.kernel, target);
  }
}

Draft Loader::loaded_draft(Options options) const {
  constexpr int kMostAttempts = 4;
  Draft made = draft(fusion, arguments, options, target);
  for (int attempt = 1;; ++attempt) {
    std::vector<Draft::Step*> steps;
    for (Draft::Step& step : made.steps) steps.push_back(&step);
    load(steps, options);
    // Unoptimised code spills whatever the plan.
    if (attempt == kMostAttempts || options.kernel_debug) return made;
    if (needs_new_graph(made, options)) {
      options.constraints.has_register_pressure = true;
      made = draft(fusion, arguments, options, target);
    } else if (!replan_spills(made, options, target)) {
      return made;
    }
  }
}

}  // namespace nvfuser
