#include "runtime/compile.h"

#include "ir/require.h"
#include "kernel/lower.h"
#include "kernel/passes.h"
#include "passes/bind.h"
#include "passes/outline_functions.h"
#include "passes/rewrites.h"
#include "plan/column_sums.h"
#include "plan/staging.h"
#include "plan/updates.h"
#include "runtime/assemble.h"
#include "runtime/dump.h"
#include "runtime/recycling.h"
#include "runtime/write_back.h"

namespace nvfuser {
namespace {

/// A scheduler's parameters describe one kernel, so for them no reduction is split.
Graph rewrite(Graph graph, const Options& options, const Target& target, bool is_for_scheduler) {
  graph = simplify(return_views(std::move(graph)));
  // After sharing, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = remove_dead_nodes(contract_products(std::move(graph)));
  if (options.hardware_math) graph = use_hardware_math(std::move(graph));
  graph = choose_layouts(std::move(graph));
  if (!is_for_scheduler) graph = reduce_in_two_steps(std::move(graph), target.sm_count);
  return view_around_library_calls(std::move(graph));
}

kir::PrintedKernel finish(kir::Kernel kernel, const CompileParams& params, Dump& dump) {
  dump.add({"kernel_ir"}, [&] { return kir::print_cuda(kernel).text; });
  kernel = kir::share_divisions(kir::vectorize(kir::hoist(std::move(kernel))));
  return kir::print_cuda(kir::place_barriers(std::move(kernel)), params);
}

Partition divide(Graph& graph, const Target& target, const PlanHints& hints) {
  Partition parts = partition(graph);
  if (split_column_sums(graph, parts, target, hints)) parts = partition(graph);
  parts = partition_around_updates(graph, std::move(parts));
  if (!may_need_outlining(graph)) return parts;
  for (const Segment& segment : parts.segments) {
    if (!segment.is_library_call(graph)) outline_functions(graph, segment.anchors, parts.is_anchor);
  }
  return parts;
}

std::pair<Plan, kir::PrintedKernel> fitted(const Graph& graph, Workload& work, const Target& target,
                                           const PlanHints& hints, const CompileParams& params, Dump& dump) {
  Plan plan = make_plan(graph, work, target, hints);
  if (plan.has_dear_passes(work) && pair_reductions(graph, work)) plan = make_plan(graph, work, target, hints);
  kir::PrintedKernel printed = finish(kir::lower(graph, work, plan), params, dump);
  Target smaller = target;
  const auto plan_again = [&] {
    plan = make_plan(graph, work, smaller, hints);
    printed = finish(kir::lower(graph, work, plan), params, dump);
  };
  // Smaller blocks exchange less through shared memory.
  while (printed.shared_bytes > target.shared_bytes_per_block && plan.threads() > kWarp) {
    smaller.threads_per_block = plan.threads() / 2;
    plan_again();
  }
  // The driver refuses a cooperative grid unless all of its blocks fit on the GPU at once.
  while (plan.spread == Spread::Grid && plan.blocks_per_sm > 1 &&
         printed.shared_bytes > shared_bytes_for_each(plan.blocks_per_sm, target)) {
    smaller.threads_per_sm = (plan.blocks_per_sm - 1) * plan.threads();
    plan_again();
  }
  if (!plan.is_resident) read_back_results(graph, work);
  plan.staging = plan_staging(graph, work, plan, target, printed.shared_bytes);
  if (plan.staging || !work.read_back.empty()) printed = finish(kir::lower(graph, work, plan), params, dump);
  return {std::move(plan), std::move(printed)};
}

/// What one attempt passes on to the next.
struct Lessons {
  PlanHints for_all;
  /// For each kernel.
  std::vector<PlanHints> hints;
  std::vector<bool> keeps_totals;
};

Program planned(BoundFusion bound, const Options& options, const Target& target, Lessons& lessons, Dump& dump) {
  const bool is_edited = !std::holds_alternative<std::monostate>(options.hints.edits);
  Graph graph = rewrite(std::move(bound.graph), options, target, is_edited);
  const Partition parts = divide(graph, target, lessons.for_all);
  dump.add({"fusion_ir"}, [&] { return graph.to_string(); });
  Assembler program(graph, bound.argument_count);
  NVF_REQUIRE(!is_edited || parts.segments.empty() || has_one_main_kernel(graph, parts),
              "a scheduler's parameters are for one kernel, which the planner does not make for these inputs");
  lessons.hints.resize(parts.segments.size(), lessons.for_all);
  for (size_t i = 1; i < lessons.hints.size(); ++i) lessons.hints[i].edits = {};
  lessons.keeps_totals.clear();
  for (auto own_hints = lessons.hints.begin(); const Segment& segment : parts.segments) {
    if (segment.is_library_call(graph)) {
      program.add_library_call(segment.anchors[0].node);
      continue;
    }
    // A fixed kernel cannot honour parameters for the compiler.
    if (auto copy = fixed_write_back(graph, segment, target); copy && options.compile_params == CompileParams()) {
      program.add_kernel(std::move(copy->printed), std::move(copy->description));
      lessons.keeps_totals.push_back(false);
      ++own_hints;
      continue;
    }
    const auto* edits = std::get_if<PointwiseEdits>(&own_hints->edits);
    Workload work = flatten(graph, parts, segment, edits ? edits->break_point : std::nullopt, is_edited);
    lessons.keeps_totals.push_back(work.row_blocks != 0);
    auto [plan, printed] = fitted(graph, work, target, *own_hints++, options.compile_params, dump);
    program.add_kernel(std::move(printed), describe(work, plan));
  }
  return std::move(program).finish();
}

/// Returns whether any kernel spilled, and could have more registers.
bool learn_from_spills(const Program& program, int64_t most_registers, Lessons& lessons) {
  bool has_learnt = false;
  for (size_t i = 0; i < lessons.keeps_totals.size(); ++i) {
    const Binary& binary = program.kernels[i].compiled->binary;
    if (binary.spill_bytes == 0 || binary.registers >= most_registers) continue;
    // Their number of blocks is part of the graph, and must match how many the GPU holds at once.
    if (lessons.keeps_totals[i] && !lessons.for_all.totals_are_crowded) {
      lessons.for_all.totals_are_crowded = true;
      lessons.hints.clear();
      return true;
    }
    lessons.hints[i].registers = std::min(round_up(binary.registers + binary.spill_bytes / 4 + 1, 8), most_registers);
    has_learnt = true;
  }
  return has_learnt;
}

Program scheduled(const ScheduledFusion& fusion, const CompileParams& params, const Target& target, Dump& dump) {
  const Graph& graph = fusion.graph;
  Assembler program(graph, fusion.argument_count);
  const Partition parts{.is_anchor = fusion.is_stored, .is_stored = fusion.is_stored};
  for (const auto& step : fusion.steps) {
    if (const auto* node = std::get_if<NodeId>(&step)) {
      Workload work = flatten(graph, parts, segment_of(graph, *node, parts.is_anchor));
      auto [plan, printed] = fitted(graph, work, target, {}, params, dump);
      program.add_kernel(std::move(printed), describe(work, plan));
      continue;
    }
    kir::PrintedKernel printed = finish(kir::lower(graph, std::get<Schedule>(step)), params, dump);
    NVF_REQUIRE(printed.shared_bytes <= target.shared_bytes_per_block,
                "{}: with the totals that threads exchange along it, the schedule needs {} bytes of shared memory in a "
                "block, but the GPU has {}",
                fmt::join(std::get<Schedule>(step).exchangers, "; "), printed.shared_bytes,
                target.shared_bytes_per_block);
    program.add_kernel(std::move(printed), "scheduled by hand");
  }
  return std::move(program).finish();
}

Program lowered(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target,
                Lessons& lessons, Dump& dump) {
  recycle_small_blocks();
  return options.auto_schedule
             ? planned(bind_arguments(fusion, arguments), options, target, lessons, dump)
             : scheduled(read_schedule(fusion, arguments, target), options.compile_params, target, dump);
}

void check_grids(const Program& program) {
  for (const Program::Kernel& kernel : program.kernels) {
    const auto [x, y, z] = kernel.printed.launch.grid;
    NVF_REQUIRE(
        x <= INT32_MAX && std::max(y, z) <= kMostGridY,
        "the tensors are too large: a kernel would need a grid of {} x {} x {} blocks, but the most is {} x {} x {}", x,
        y, z, INT32_MAX, kMostGridY, kMostGridY);
  }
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
                Host& host) {
  constexpr int kMostAttempts = 4;
  const Target target = options.target.value_or(device.target());
  Lessons lessons{options.hints};
  for (int attempt = 1;; ++attempt) {
    Dump dump(options);
    dump.add({"fusion_ir_original", "fusion_ir_math"}, [&] { return fusion.toString(); });
    Program program = lowered(fusion, arguments, options, target, lessons, dump);
    check_grids(program);
    program.load_kernels(device, host);
    if (attempt < kMostAttempts && learn_from_spills(program, options.compile_params.maxrregcount, lessons)) continue;
    check_shared_memory(fusion, program);
    dump.finish(program, arguments, target);
    return program;
  }
}

Program draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target) {
  Lessons lessons{options.hints};
  Dump dump(options);
  return lowered(fusion, arguments, options, target, lessons, dump);
}

Outline outline(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                const Target& target) {
  Graph graph = rewrite(bind_arguments(fusion, arguments).graph, options, target, true);
  Partition parts = divide(graph, target, options.hints);
  return {std::move(graph), std::move(parts)};
}

std::pair<Plan, kir::PrintedKernel> plan_kernel(const Graph& graph, Workload& work, const Target& target,
                                                const PlanHints& hints) {
  const Options quiet;
  Dump dump(quiet);
  return fitted(graph, work, target, hints, quiet.compile_params, dump);
}

std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options) {
  const Target target = options.target.value_or(Target::named("sm_90"));
  Graph graph = rewrite(bind_arguments(fusion, arguments).graph, options, target, false);
  const Partition parts = partition_around_updates(graph, partition(graph));
  std::vector<std::vector<int64_t>> steps;
  for (const Segment& segment : parts.segments) {
    std::vector<int64_t>& names = steps.emplace_back();
    for (const Access& access : segment.accesses) {
      const int64_t name = graph[access.node].tensor_name;
      if (access.is_write && parts.is_stored[access.node] && name >= 0) names.push_back(name);
    }
  }
  return steps;
}

}  // namespace nvfuser
