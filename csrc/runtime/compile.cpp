#include "runtime/compile.h"

#include "ir/require.h"
#include "kernel/lower.h"
#include "kernel/passes.h"
#include "passes/bind.h"
#include "passes/outline_functions.h"
#include "passes/rewrites.h"
#include "plan/column_sums.h"
#include "plan/staging.h"
#include "plan/transfers.h"
#include "plan/updates.h"
#include "runtime/assemble.h"
#include "runtime/dump.h"
#include "runtime/explain.h"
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

void add_planned_kernel(Assembler& program, const Graph& graph, const Segment& segment, Workload& work,
                        const Target& target, const PlanHints& hints, const CompileParams& params, Dump& dump) {
  auto [plan, printed] = fitted(graph, work, target, hints, params, dump);
  program.add_kernel(segment, {std::move(printed), describe(work, plan), scheduler_of(work)},
                     bytes_read_again(work, plan));
}

Program with_origins(Program program, Origins origins) {
  program.origins = std::make_shared<Origins>(std::move(origins));
  return program;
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
  Partition parts = divide(graph, target, lessons.for_all);
  dump.add({"fusion_ir"}, [&] { return graph.to_string(); });
  Assembler program(graph, parts.is_stored, bound.argument_count);
  NVF_REQUIRE(!is_edited || parts.segments.empty() || has_one_main_kernel(graph, parts),
              "a scheduler's parameters are for one kernel, which the planner does not make for these inputs");
  lessons.hints.resize(parts.segments.size(), lessons.for_all);
  for (size_t i = 1; i < lessons.hints.size(); ++i) lessons.hints[i].edits = {};
  lessons.keeps_totals.clear();
  for (auto own_hints = lessons.hints.begin(); const Segment& segment : parts.segments) {
    if (segment.is_library_call(graph)) {
      program.add_library_call(segment);
      continue;
    }
    // A fixed kernel cannot honour parameters for the compiler.
    if (auto copy = fixed_write_back(graph, segment, target); copy && options.compile_params == CompileParams()) {
      program.add_kernel(segment, {std::move(copy->printed), std::move(copy->description), SchedulerType::PointWise});
      lessons.keeps_totals.push_back(false);
      ++own_hints;
      continue;
    }
    const auto* edits = std::get_if<PointwiseEdits>(&own_hints->edits);
    Workload work = flatten(graph, parts, segment, edits ? edits->break_point : std::nullopt, is_edited);
    lessons.keeps_totals.push_back(work.row_blocks != 0);
    add_planned_kernel(program, graph, segment, work, target, *own_hints++, options.compile_params, dump);
  }
  Program finished = std::move(program).finish();
  return with_origins(std::move(finished), {std::move(graph), std::move(parts.segments)});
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

/// Its anchors are the tensors that it stores.
Segment segment_of(const Schedule& schedule) {
  Segment segment;
  for (const Stage& stage : schedule.stages) {
    for (ValueId id = 0; id < stage.flow.size(); ++id) {
      const Flow& load = stage.flow[id];
      if (load.kind == FlowKind::Load && !stage.reads.contains(id))
        segment.accesses.push_back({load.node, load.index, false});
    }
    for (const Storage& storage : stage.storages) {
      if (storage.place != Storage::Place::Global) continue;
      segment.anchors.push_back({storage.node});
      segment.accesses.push_back({storage.node, storage.offset, true});
    }
  }
  return segment;
}

Program scheduled(ScheduledFusion fusion, const CompileParams& params, const Target& target, Dump& dump) {
  const Graph& graph = fusion.graph;
  Assembler program(graph, fusion.is_stored, fusion.argument_count);
  std::vector<Segment> segments;
  const Partition parts{.is_anchor = fusion.is_stored, .is_stored = fusion.is_stored};
  for (const auto& step : fusion.steps) {
    if (const auto* node = std::get_if<NodeId>(&step)) {
      const Segment& segment = segments.emplace_back(segment_of(graph, *node, parts.is_anchor));
      Workload work = flatten(graph, parts, segment);
      add_planned_kernel(program, graph, segment, work, target, {}, params, dump);
      continue;
    }
    kir::PrintedKernel printed = finish(kir::lower(graph, std::get<Schedule>(step)), params, dump);
    NVF_REQUIRE(printed.shared_bytes <= target.shared_bytes_per_block,
                "{}: with the totals that threads exchange along it, the schedule needs {} bytes of shared memory in a "
                "block, but the GPU has {}",
                fmt::join(std::get<Schedule>(step).exchangers, "; "), printed.shared_bytes,
                target.shared_bytes_per_block);
    program.add_kernel(segments.emplace_back(segment_of(std::get<Schedule>(step))),
                       {std::move(printed), "scheduled by hand"});
  }
  Program finished = std::move(program).finish();
  return with_origins(std::move(finished), {std::move(fusion.graph), std::move(segments), true});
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
  const double start = Period::now();
  Lessons lessons{options.hints};
  for (int attempt = 1;; ++attempt) {
    Dump dump(options);
    dump.add({"fusion_ir_original", "fusion_ir_math"}, [&] { return fusion.toString(); });
    Program program = lowered(fusion, arguments, options, target, lessons, dump);
    check_grids(program);
    program.load_kernels(device, host, options.debug_info());
    // Unoptimised code spills whatever the plan.
    const bool may_replan = attempt < kMostAttempts && !options.kernel_debug;
    if (may_replan && learn_from_spills(program, options.compile_params.maxrregcount, lessons)) continue;
    check_shared_memory(fusion, program);
    program.bytes_per_second = target.bytes_per_second;
    program.compiling = {start, Period::now()};
    dump.finish(program, arguments, target);
    return program;
  }
}

Program draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target) {
  Lessons lessons{options.hints};
  Dump dump(options);
  return lowered(fusion, arguments, options, target, lessons, dump);
}

SchedulerType scheduler_of(const Workload& work) {
  using enum SchedulerType;
  if (work.is_pointwise) return work.transposed.empty() ? PointWise : Transpose;
  if (work.scan) return None;
  if (work.row_blocks) return InnerOuterPersistent;
  if (work.passes().size() == 1) return Reduction;
  return work.columns_are_inner ? InnerPersistent : OuterPersistent;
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
