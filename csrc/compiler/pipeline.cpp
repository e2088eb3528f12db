#include "compiler/pipeline.h"

#include <algorithm>
#include <utility>

#include "compiler/choose_matmuls.h"
#include "compiler/history.h"
#include "compiler/product_routes.h"
#include "compiler/write_back.h"
#include "explain/dump.h"
#include "explain/transfers.h"
#include "graph/bind.h"
#include "graph/outline_functions.h"
#include "graph/rewrites.h"
#include "graph/summed_products.h"
#include "graph/verify.h"
#include "kernel/passes.h"
#include "kernel/tasks.h"
#include "lower/lower.h"
#include "plan/attention_plan.h"
#include "plan/column_sums.h"
#include "plan/general.h"
#include "plan/join_halves.h"
#include "plan/matmul_plan.h"
#include "plan/product_plan.h"
#include "plan/propose.h"
#include "plan/tabulate_cats.h"
#include "plan/updates.h"
#include "support/require.h"
#include "support/verifying.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

template <class Ir>
Ir checked(Ir ir) {
  if (is_verifying()) verify(ir);
  return ir;
}

/// A kernel that is ready to be printed.
struct Lowered {
  kir::Kernel loops;
  /// All but its text.
  Program::Kernel about;
  std::string dumped;
};

Lowered finished(kir::Kernel loops, Program::Kernel about, const Options& options) {
  loops = checked(std::move(loops));
  std::string dumped = Dump(options.dump).name_for(Dump::Stage::LoopIr) ? kir::print_cuda(loops).text : "";
  loops = checked(kir::share_divisions(optimize_loops(std::move(loops))));
  return {checked(kir::place_barriers(std::move(loops))), std::move(about), std::move(dumped)};
}

/// All but its text.
Program::Kernel about(const Plan& plan) { return {{}, describe(plan), plan.work.kind(), bytes_read_again(plan)}; }

Lowered lowered(const Partitioned& fusion, const Segment& segment, const Options& options, const Target& target,
                const Constraints& constraints) {
  if (segment.form == Form::Product) {
    const ProductPlan plan = plan_product(fusion.graph, fusion.parts, segment, target, constraints);
    return finished(kir::lower(fusion.graph, plan), {{}, describe(plan), KernelKind{Family::Product}}, options);
  }
  if (segment.form == Form::Matmul) {
    const MatmulPlan plan = plan_matmul(fusion.graph, fusion.parts, segment, target, constraints);
    return finished(kir::lower(fusion.graph, plan), {{}, describe(plan), KernelKind{Family::Product}}, options);
  }
  if (segment.form == Form::Attention) {
    const AttentionPlan plan =
        plan_attention(attention_workload(fusion.graph, fusion.parts, segment), target, constraints);
    return finished(kir::lower(fusion.graph, plan), {{}, describe(plan), KernelKind{Family::InnerReduction}}, options);
  }
  const Plan plan = plan_kernel(fusion.graph, workload_of(fusion, segment, constraints), target, constraints);
  Lowered made = finished(kir::lower(fusion.graph, plan), about(plan), options);
  NVF_ENSURE(!is_verifying() || kir::print_cuda(made.loops).shared_bytes == plan.shared_bytes);
  return made;
}

Draft::Step printed(size_t segment, Lowered kernel, const Options& options) {
  kernel.about.printed = kir::print_cuda(kernel.loops, options.compile_params);
  return {.segments = {segment}, .kernel = std::move(kernel.about), .loop_ir = std::move(kernel.dumped)};
}

/// The kernel of one segment of sweeps, with as little lowering and compiling as the executor's history allows.
Draft::Step recalled(const Partitioned& fusion, size_t position, const Options& options, const Target& target,
                     const Constraints& constraints) {
  const Graph& graph = fusion.graph;
  Draft::Step step{.segments = {position}};
  const LoweringCache::Print print = [&](kir::Kernel loops) {
    return kir::print_cuda(finished(std::move(loops), {}, options).loops, options.compile_params);
  };
  const auto write = [&](const Plan& plan) {
    step.kernel = about(plan);
    step.kernel->printed = options.history->lowerings.printed(graph, plan, print);
    NVF_ENSURE(!is_verifying() || step.kernel->printed.shared_bytes == plan.shared_bytes);
  };
  Plan plan =
      plan_kernel(graph, workload_of(fusion, fusion.parts.segments[position], constraints), target, constraints);
  write(plan);
  // Whoever tunes, or asks for some choices, wants each length's own kernel.
  const bool is_free = std::holds_alternative<std::monostate>(constraints.fixed) && constraints.candidate.empty() &&
                       !constraints.least_registers && !options.autotune && !options.has_fixed_sizes;
  if (!is_free || !can_be_general(plan.work, plan)) return step;
  const auto is_built = [&] { return options.is_built && options.is_built(step.kernel->printed.text); };
  if (!options.prefers_general && is_built()) return step;
  const bool is_wanted = options.prefers_general ||
                         options.history->prefers_general(position, plan.work.columns, step.kernel->printed.text);
  if (!is_wanted && !options.is_built) return step;
  Draft::Step own = step;
  const Choices choices = generalized(graph, plan.work, target, plan);
  plan = make_plan(graph, std::move(plan.work), choices);
  if (plan.shared_bytes <= target.shared_bytes_per_block) write(plan);
  if (is_wanted || is_built()) return step;
  return own;
}

Draft::Step written_alone(const Partitioned& fusion, size_t position, const Options& options, const Target& target,
                          const Constraints& constraints) {
  const Segment& segment = fusion.parts.segments[position];
  // A replay has no loop IR to dump.
  if (options.history && segment.form == Form::Sweeps && !Dump(options.dump).name_for(Dump::Stage::LoopIr))
    return recalled(fusion, position, options, target, constraints);
  return printed(position, lowered(fusion, segment, options, target, constraints), options);
}

/// Returns the launches of several tasks. The segments that are left without company go into `alone`.
std::vector<Draft::Step> write_tasks(const Partitioned& fusion, const Bundle& segments, const Options& options,
                                     const Target& target, Constraints constraints, Bundle& alone) {
  constraints.bundle = size_of(fusion, segments);
  std::vector<kir::PrintedKernel> tasks;
  std::vector<std::pair<size_t, Lowered>> sources;
  for (const size_t position : segments) {
    Lowered kernel = lowered(fusion, fusion.parts.segments[position], options, target, constraints);
    std::optional<kir::PrintedKernel> task = kir::print_task(std::exchange(kernel.loops, {}));
    if (task) {
      tasks.push_back(std::move(*task));
      sources.emplace_back(position, std::move(kernel));
    } else {
      alone.push_back(position);
    }
  }
  std::vector<Draft::Step> steps;
  for (const kir::TaskTable& table : kir::fill_tables(tasks)) {
    const std::vector<size_t> members = table.tasks();
    const auto& [first, model] = sources[members[0]];
    if (members.size() == 1) {
      alone.push_back(first);
      continue;
    }
    Program::Kernel kernel{
        kir::print_bundle(tasks, table, options.compile_params),
        fmt::format("{} independent tasks share the launch; the first has {}", members.size(), model.about.description),
        model.about.kind};
    Bundle positions;
    for (const size_t member : members) {
      positions.push_back(sources[member].first);
      kernel.bytes_read_again += sources[member].second.about.bytes_read_again;
    }
    steps.push_back({std::move(positions), std::move(kernel), std::nullopt, model.dumped});
  }
  return steps;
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
      made.steps.push_back(
          printed(segments.size() - 1, lowered(made.fusion, segments.back(), options, target, {}), options));
      continue;
    }
    const auto& schedule = std::get<Schedule>(step);
    NVF_REQUIRE(!schedule.loaders || !schedule.loaders->registers ||
                    (!options.kernel_debug && options.compile_params.maxrregcount == CompileParams().maxrregcount),
                "num_registers cannot be combined with maxrregcount or kernel_debug: warps trade registers only in "
                "optimised code with no limit on them");
    segments.push_back(segment_of(schedule));
    Draft::Step written = printed(segments.size() - 1,
                                  finished(kir::lower(graph, schedule), {{}, "scheduled by hand"}, options), options);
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

Graph rewritten(Graph graph, const Options& options, const Target& target, const GraphChoices& choices) {
  const ProductRoutes routes = routes_of(graph, choices);
  graph = checked(return_views(checked(std::move(graph))));
  graph = checked(average_in_float(std::move(graph)));
  graph = checked(simplify(std::move(graph)));
  const bool asks_for_matmul = std::holds_alternative<MatmulConstraints>(options.constraints.fixed);
  if (asks_for_matmul) graph = checked(simplify(call_summed_products(std::move(graph))));
  if (std::ranges::count(graph.nodes, NodeKind::Library, &Node::kind) != 0) {
    const auto judge = [&](const LibraryOp& call, const ProductSizes& sizes) -> std::string_view {
      if (asks_for_matmul) return "the kernel of large products is asked for";
      return why_library_product(sizes, target, policy_of(call, routes, MatmulPolicy::WhereQuicker));
    };
    graph = checked(simplify(generate_products(std::move(graph), judge)));
  }
  const bool scatters = std::ranges::count(graph.nodes, NodeKind::Scatter, &Node::kind) != 0;
  if (scatters) {
    graph = checked(simplify(settle_repeated_indices(std::move(graph), options.is_deterministic)));
    graph = checked(pass_loop_constants(remove_dead_nodes(scatter_through_views(std::move(graph)))));
  }
  graph = checked(compare_draws_as_integers(std::move(graph)));
  // It follows the sharing of equal nodes, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = checked(remove_dead_nodes(contract_products(std::move(graph))));
  if (options.hardware_math) graph = checked(use_hardware_math(std::move(graph)));
  graph = checked(choose_layouts(std::move(graph)));
  if (choices.may_reorder) graph = checked(reduce_in_two_steps(std::move(graph), target.sm_count));
  if (scatters) graph = checked(choose_scatter_memory(std::move(graph)));
  graph = checked(view_around_library_calls(std::move(graph)));
  return checked(choose_matmuls(std::move(graph), target, options.matmul_policy(), routes));
}

Partitioned partition_fusion(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                             const Target& target, const GraphChoices& choices) {
  BoundFusion bound =
      options.history ? bind_arguments(fusion, arguments, options.history->order) : bind_arguments(fusion, arguments);
  Graph graph = rewritten(std::move(bound.graph), options, target, choices);
  Partition parts = partition(graph);
  if (choices.splits_column_sums && split_column_sums(graph, parts, target, options.constraints))
    parts = partition(graph);
  parts = partition_around_updates(graph, std::move(parts));
  take_over_spare_inputs(graph, parts, options.spare_inputs);
  if (may_need_outlining(graph)) {
    for (const Segment& segment : parts.segments) {
      if (!segment.is_library_call(graph) && segment.form == Form::Sweeps)
        outline_functions(graph, segment.anchors, parts.is_anchor);
    }
  }
  return {checked(std::move(graph)), std::move(parts), bound.argument_count, choices};
}

BundleSize size_of(const Partitioned& fusion, const Bundle& segments) {
  BundleSize size;
  for (const size_t position : segments) {
    const int64_t elements = elements_of(fusion.parts.segments[position]);
    size = {size.elements + elements, std::max(size.most_in_one, elements)};
  }
  return size;
}

Workload workload_of(const Partitioned& fusion, const Segment& segment, const Constraints& constraints) {
  Workload work = join_halves(fusion.graph, flatten(fusion.graph, fusion.parts, segment, fusion.choices, constraints));
  // A kernel with a table shares no launch, which only a long cat is worth.
  return tabulate_cats(fusion.graph, std::move(work),
                       constraints.bundle ? fitted::kMostCatPieces + 1 : fitted::kLeastTabledPieces);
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

std::vector<Draft::Step> write_kernels(const Partitioned& fusion, const Bundle& segments, const Options& options,
                                       const Target& target, const Constraints& constraints) {
  const bool may_share = segments.size() > 1 && std::holds_alternative<std::monostate>(constraints.fixed) &&
                         options.compile_params.index_type != DataType::Int;
  Bundle alone = may_share ? Bundle() : segments;
  std::vector<Draft::Step> steps;
  if (may_share) steps = write_tasks(fusion, segments, options, target, constraints, alone);
  for (Draft::Step& step : steps) step.constraints = constraints;
  for (Constraints own = constraints; const size_t position : alone) {
    steps.push_back(written_alone(fusion, position, options, target, own));
    steps.back().constraints = own;
    steps.back().may_pad = fusion.parts.segments.size() == 1 && fusion.parts.segments[0].form == Form::Sweeps &&
                           std::holds_alternative<std::monostate>(own.fixed);
    own.fixed = {};
  }
  return steps;
}

Draft draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target) {
  if (!options.auto_schedule) return draft_of(read_schedule(fusion, arguments, target), options, target);
  Constraints constraints = options.constraints;
  GraphChoices choices = options.graph_choices;
  choices.may_reorder &= !constraints.is_edited();
  Draft made{partition_fusion(fusion, arguments, options, target, choices)};
  NVF_REQUIRE(!constraints.is_edited() || made.fusion.parts.segments.empty() || has_one_main_kernel(made.fusion),
              "a scheduler's parameters are for one kernel, which the planner does not make for these inputs");
  if (std::holds_alternative<MatmulConstraints>(constraints.fixed)) {
    const std::string_view fault = why_not_one_matmul(made.fusion);
    NVF_REQUIRE(fault.empty(), "the matmul scheduler cannot take these inputs: {}", fault);
  }
  // A fixed kernel cannot honour parameters for the compiler.
  const bool may_be_fixed = options.compile_params == CompileParams();
  for (const Bundle& bundle : bundle_segments(made.fusion.graph, made.fusion.parts)) {
    const Segment& first = made.fusion.parts.segments[bundle[0]];
    if (first.is_library_call(made.fusion.graph)) {
      made.steps.push_back({bundle});
      continue;
    }
    std::optional<Program::Kernel> fixed =
        may_be_fixed && bundle.size() == 1 ? fixed_write_back(made.fusion.graph, first, target) : std::nullopt;
    if (fixed) {
      made.steps.push_back({bundle, std::move(fixed)});
    } else {
      std::ranges::move(write_kernels(made.fusion, bundle, options, target, constraints),
                        std::back_inserter(made.steps));
    }
    constraints.fixed = {};
  }
  return made;
}

std::string_view why_not_one_matmul(const Partitioned& fusion) {
  for (const Node& node : fusion.graph.nodes) {
    const auto* call = node.if_is<attributes::Library>();
    if (call && !call->reason.empty()) return call->reason;
  }
  return has_one_main_kernel(fusion, Form::Matmul) ? "" : "its work is not one product and an epilogue";
}

bool has_one_main_kernel(const Partitioned& fusion, Form form) {
  const std::vector<Segment>& segments = fusion.parts.segments;
  if (segments.empty() || segments[0].is_library_call(fusion.graph) || segments[0].form != form) return false;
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
