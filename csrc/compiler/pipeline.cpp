#include "compiler/pipeline.h"

#include "compiler/assemble.h"
#include "compiler/kernel_writer.h"
#include "compiler/recycling.h"
#include "compiler/write_back.h"
#include "explain/explain.h"
#include "graph/bind.h"
#include "graph/outline_functions.h"
#include "graph/rewrites.h"
#include "lower/lower.h"
#include "plan/column_sums.h"
#include "plan/updates.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// A scheduler's parameters describe one kernel, so for them no reduction is split.
Graph rewrite(Graph graph, const Options& options, const Target& target, bool is_for_scheduler) {
  graph = simplify(average_in_float(return_views(std::move(graph))));
  // After sharing, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = remove_dead_nodes(contract_products(std::move(graph)));
  if (options.hardware_math) graph = use_hardware_math(std::move(graph));
  graph = choose_layouts(std::move(graph));
  if (!is_for_scheduler) graph = reduce_in_two_steps(std::move(graph), target.sm_count);
  return view_around_library_calls(std::move(graph));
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

Program planned(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target,
                Lessons& lessons, Dump& dump) {
  const bool is_edited = !std::holds_alternative<std::monostate>(options.hints.edits);
  BoundFusion bound = bind_arguments(fusion, arguments);
  Graph graph = rewrite(std::move(bound.graph), options, target, is_edited);
  Partition parts = divide(graph, target, lessons.for_all);
  dump.add({"fusion_ir"}, [&] { return graph.to_string(); });
  NVF_REQUIRE(!is_edited || parts.segments.empty() || has_one_main_kernel(graph, parts),
              "a scheduler's parameters are for one kernel, which the planner does not make for these inputs");

  const KernelWriter writer{graph, target, options.compile_params, dump};
  Assembler program(graph, parts.is_stored, bound.argument_count);
  lessons.for_each_kernel.resize(parts.segments.size(), lessons.for_all);
  for (size_t kernels = 0; const Segment& segment : parts.segments) {
    if (segment.is_library_call(graph)) {
      program.add_library_call(segment);
      continue;
    }
    PlanHints& hints = lessons.for_each_kernel[kernels];
    if (kernels++ > 0) hints.edits = {};
    // A fixed kernel cannot honour parameters for the compiler.
    if (auto copy = fixed_write_back(graph, segment, target); copy && options.compile_params == CompileParams()) {
      program.add_kernel(segment, std::move(*copy));
      continue;
    }
    const auto* edits = std::get_if<PointwiseEdits>(&hints.edits);
    Workload work = flatten(graph, parts, segment, edits ? edits->break_point : std::nullopt, is_edited);
    program.add_kernel(segment, writer.planned(std::move(work), hints));
  }
  Program finished = std::move(program).finish();
  finished.origins = std::make_shared<Origins>(Origins{std::move(graph), std::move(parts.segments)});
  return finished;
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
  const Partition parts{.is_anchor = fusion.is_stored, .is_stored = fusion.is_stored};
  const KernelWriter writer{graph, target, params, dump};
  Assembler program(graph, fusion.is_stored, fusion.argument_count);
  std::vector<Segment> segments;
  for (const auto& step : fusion.steps) {
    if (const auto* node = std::get_if<NodeId>(&step)) {
      const Segment& segment = segments.emplace_back(segment_of(graph, *node, parts.is_anchor));
      program.add_kernel(segment, writer.planned(flatten(graph, parts, segment), {}));
      continue;
    }
    const auto& schedule = std::get<Schedule>(step);
    kir::PrintedKernel printed = writer.printed(kir::lower(graph, schedule));
    NVF_REQUIRE(printed.shared_bytes <= target.shared_bytes_per_block,
                "{}: with the totals that threads exchange along it, the schedule needs {} bytes of shared memory in a "
                "block, but the GPU has {}",
                fmt::join(schedule.exchangers, "; "), printed.shared_bytes, target.shared_bytes_per_block);
    program.add_kernel(segments.emplace_back(segment_of(schedule)), {std::move(printed), "scheduled by hand"});
  }
  Program finished = std::move(program).finish();
  finished.origins = std::make_shared<Origins>(Origins{std::move(fusion.graph), std::move(segments), true});
  return finished;
}

}  // namespace

Program lower_fusion(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                     const Target& target, Lessons& lessons, Dump& dump) {
  recycle_small_blocks();
  if (options.auto_schedule) return planned(fusion, arguments, options, target, lessons, dump);
  return scheduled(read_schedule(fusion, arguments, target), options.compile_params, target, dump);
}

Outline outline(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                const Target& target) {
  Graph graph = rewrite(bind_arguments(fusion, arguments).graph, options, target, true);
  Partition parts = divide(graph, target, options.hints);
  return {std::move(graph), std::move(parts)};
}

std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options) {
  const Target target = options.target.value_or(Target::usual());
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
