#include "compiler/pipeline.h"

#include <algorithm>

#include "compiler/write_back.h"
#include "explain/dump.h"
#include "explain/transfers.h"
#include "graph/bind.h"
#include "graph/outline_functions.h"
#include "graph/rewrites.h"
#include "graph/verify.h"
#include "kernel/passes.h"
#include "lower/lower.h"
#include "plan/column_sums.h"
#include "plan/propose.h"
#include "plan/updates.h"
#include "support/require.h"
#include "support/verifying.h"

namespace nvfuser {
namespace {

template <class Ir>
Ir checked(Ir ir) {
  if (is_verifying()) verify(ir);
  return ir;
}

Draft::Step printed(kir::Kernel kernel, const Options& options) {
  Draft::Step step{.loop_ir = Dump(options.dump).name_for(Dump::Stage::LoopIr) ? kir::print_cuda(kernel).text : ""};
  kernel = checked(kir::share_divisions(optimize_loops(std::move(kernel))));
  step.kernel = {kir::print_cuda(checked(kir::place_barriers(std::move(kernel))), options.compile_params)};
  return step;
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

/// A schedule made by hand takes the place of rewriting, partitioning and planning, but for its final reductions
/// and copies, which are planned.
Draft draft_of(ScheduledFusion scheduled, const Options& options, const Target& target) {
  Draft made{{checked(std::move(scheduled.graph)),
              {.is_anchor = scheduled.is_stored, .is_stored = scheduled.is_stored},
              scheduled.argument_count}};
  const Graph& graph = made.fusion.graph;
  std::vector<Segment>& segments = made.fusion.parts.segments;
  for (const auto& step : scheduled.steps) {
    if (const auto* node = std::get_if<NodeId>(&step)) {
      segments.push_back(segment_of(graph, *node, scheduled.is_stored));
      made.steps.push_back(write_kernel(made.fusion, segments.back(), options, target, {}));
      made.steps.back().constraints.reset();
      continue;
    }
    const auto& schedule = std::get<Schedule>(step);
    segments.push_back(segment_of(schedule));
    Draft::Step written = printed(checked(kir::lower(graph, schedule)), options);
    written.kernel->description = "scheduled by hand";
    NVF_REQUIRE(written.kernel->printed.shared_bytes <= target.shared_bytes_per_block,
                "{}: with the partial results that threads exchange along it, the schedule needs {} bytes of shared "
                "memory in a "
                "block, but the GPU has {}",
                fmt::join(schedule.exchangers, "; "), written.kernel->printed.shared_bytes,
                target.shared_bytes_per_block);
    made.steps.push_back(std::move(written));
  }
  return made;
}

}  // namespace

Partitioned partition_fusion(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                             const Target& target, const GraphChoices& choices) {
  BoundFusion bound = bind_arguments(fusion, arguments);
  Graph graph = checked(std::move(bound.graph));
  graph = checked(return_views(std::move(graph)));
  graph = checked(average_in_float(std::move(graph)));
  graph = checked(simplify(std::move(graph)));
  const bool scatters = std::ranges::count(graph.nodes, NodeKind::Scatter, &Node::kind) != 0;
  if (scatters) {
    graph = checked(simplify(settle_repeated_indices(std::move(graph), options.is_deterministic)));
    graph = checked(pass_loop_constants(remove_dead_nodes(scatter_through_views(std::move(graph)))));
  }
  // It follows the sharing of equal nodes, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = checked(remove_dead_nodes(contract_products(std::move(graph))));
  if (options.hardware_math) graph = checked(use_hardware_math(std::move(graph)));
  graph = checked(choose_layouts(std::move(graph)));
  if (choices.may_reorder) graph = checked(reduce_in_two_steps(std::move(graph), target.sm_count));
  if (scatters) graph = checked(choose_scatter_memory(std::move(graph)));
  graph = checked(view_around_library_calls(std::move(graph)));

  Partition parts = partition(graph);
  if (choices.splits_column_sums && split_column_sums(graph, parts, target, options.constraints))
    parts = partition(graph);
  parts = partition_around_updates(graph, std::move(parts));
  if (!scatters) take_over_spare_inputs(graph, parts, options.spare_inputs);
  if (may_need_outlining(graph)) {
    for (const Segment& segment : parts.segments) {
      if (!segment.is_library_call(graph)) outline_functions(graph, segment.anchors, parts.is_anchor);
    }
  }
  return {checked(std::move(graph)), std::move(parts), bound.argument_count, choices};
}

Workload workload_of(const Partitioned& fusion, const Segment& segment, const Constraints& constraints) {
  return flatten(fusion.graph, fusion.parts, segment, fusion.choices, constraints);
}

Plan plan_kernel(const Graph& graph, Workload work, const Target& target, const Constraints& constraints) {
  const Choices choices = propose(graph, work, target, constraints);
  Plan plan = make_plan(graph, std::move(work), choices);
  if (is_verifying() || std::holds_alternative<Choices>(constraints.fixed)) {
    if (const std::optional<std::string> fault = fault_in(plan, target))
      fail("this kernel cannot be planned: {}", *fault);
  }
  return plan;
}

kir::Kernel optimize_loops(kir::Kernel kernel) {
  return checked(kir::vectorize(checked(kir::hoist(std::move(kernel)))));
}

Draft::Step write_kernel(const Partitioned& fusion, const Segment& segment, const Options& options,
                         const Target& target, const Constraints& constraints) {
  const Plan plan = plan_kernel(fusion.graph, workload_of(fusion, segment, constraints), target, constraints);
  Draft::Step step = printed(checked(kir::lower(fusion.graph, plan)), options);
  NVF_ENSURE(!is_verifying() || step.kernel->printed.shared_bytes == plan.shared_bytes);
  step.kernel = {std::move(step.kernel->printed), describe(plan), plan.work.kind(), bytes_read_again(plan)};
  step.constraints = constraints;
  return step;
}

Draft draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target) {
  if (!options.auto_schedule) return draft_of(read_schedule(fusion, arguments, target), options, target);
  Constraints constraints = options.constraints;
  Draft made{partition_fusion(fusion, arguments, options, target, {.may_reorder = !constraints.is_edited()})};
  NVF_REQUIRE(!constraints.is_edited() || made.fusion.parts.segments.empty() || has_one_main_kernel(made.fusion),
              "a scheduler's parameters are for one kernel, which the planner does not make for these inputs");
  // A fixed kernel cannot honour parameters for the compiler.
  const bool may_be_fixed = options.compile_params == CompileParams();
  for (const Segment& segment : made.fusion.parts.segments) {
    Draft::Step& step = made.steps.emplace_back();
    if (segment.is_library_call(made.fusion.graph)) continue;
    if (may_be_fixed) step.kernel = fixed_write_back(made.fusion.graph, segment, target);
    if (!step.kernel) step = write_kernel(made.fusion, segment, options, target, constraints);
    constraints.fixed = {};
  }
  return made;
}

bool has_one_main_kernel(const Partitioned& fusion) {
  const std::vector<Segment>& segments = fusion.parts.segments;
  if (segments.empty() || segments[0].is_library_call(fusion.graph) || segments[0].form != Form::Sweeps) return false;
  return std::all_of(segments.begin() + 1, segments.end(), [&](const Segment& segment) {
    return std::ranges::any_of(segment.accesses, [&](const Access& access) {
      return !access.is_write && fusion.graph[access.node].kind == NodeKind::Partial;
    });
  });
}

std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options) {
  const Target target = options.target.value_or(Target::usual());
  const Partitioned cut = partition_fusion(fusion, arguments, options, target, {.splits_column_sums = false});
  std::vector<std::vector<int64_t>> steps;
  for (const Segment& segment : cut.parts.segments) {
    std::vector<int64_t>& names = steps.emplace_back();
    for (const Access& access : segment.accesses) {
      const int64_t name = cut.graph[access.node].tensor_name;
      if (access.is_write && cut.parts.is_stored[access.node] && name >= 0) names.push_back(name);
    }
  }
  return steps;
}

}  // namespace nvfuser
