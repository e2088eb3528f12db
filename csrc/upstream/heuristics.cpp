#include "upstream/heuristics.h"

#include <algorithm>

#include "driver/gpu.h"
#include "lower/lower.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using enum SchedulerType;

constexpr const char* kAppliedKey = "nvfuser.applied_scheduler";

struct AppliedScheduler {
  std::shared_ptr<const HeuristicParams> params;
};

Target target_for(const Options& options, int device) {
  if (options.target) return *options.target;
  return device == Argument::kCpu ? Target::usual() : gpu(device).target();
}

bool resizes(const Expr* expr) {
  return expr->kind() == OpKind::Slice || expr->kind() == OpKind::Pad || expr->kind() == OpKind::Cat;
}

std::unique_ptr<HeuristicParams> params_of(SchedulerType type, const Graph& graph, const Workload& work,
                                           const Plan& plan) {
  if (type == Transpose) return std::make_unique<HeuristicParams>(type);
  const int64_t lanes = plan.rows.vector_width * plan.columns.vector_width;
  if (work.is_pointwise) {
    auto params = std::make_unique<PointwiseParams>(type);
    params->break_point = row_axes_of(graph, work);
    params->vectorization_factor = lanes;
    params->unroll_factor_inner = plan.rows.unroll * plan.columns.unroll;
    return params;
  }
  auto params = std::make_unique<ReductionParams>(type);
  params->vectorization_factor = lanes;
  params->unroll_factor = plan.columns.unroll;
  params->threads_per_row = plan.columns.threads;
  params->threads_per_block = plan.threads();
  params->cluster_size = plan.split == Split::Cluster ? plan.blocks_per_row : 1;
  params->is_resident = plan.is_persistent;
  return params;
}

template <class T>
std::optional<T> changed(T value, T before) {
  return value == before ? std::nullopt : std::optional(value);
}

std::optional<int64_t> changed_size(const HeuristicParams& params, ParallelType type) {
  if (!params.lparams.hasDim(type)) return std::nullopt;
  return changed<int64_t>(params.lparams.getDim(type), params.proposed ? params.proposed->lparams.getRawVal(type) : -1);
}

void constrain(Constraints& constraints, const PointwiseParams& params) {
  // Without a proposal, every field is the user's.
  const PointwiseParams* before = params.proposed ? params.proposed->as<PointwiseParams>() : nullptr;
  bool is_edited = false;
  const auto noted = [&]<class T>(const char* name, std::optional<T> value) {
    is_edited |= value.has_value();
    return Fixed<T>{name, value};
  };
  const auto edit = [&](const char* name, auto field) {
    return noted(name, before ? changed(params.*field, before->*field) : std::optional(params.*field));
  };
  PointwiseConstraints fixed{.name = "PointwiseParams",
                             .row_axes = edit("break_point", &PointwiseParams::break_point),
                             .block_has_rows = edit("split_block", &PointwiseParams::split_block),
                             .folds_grid_y = edit("split_grid_y_dim", &PointwiseParams::split_grid_y_dim),
                             .has_rows_in_x = edit("flip_grid_binding", &PointwiseParams::flip_grid_binding),
                             .vector_width = edit("vectorization_factor", &PointwiseParams::vectorization_factor),
                             .inner_unroll = edit("unroll_factor_inner", &PointwiseParams::unroll_factor_inner),
                             .outer_unroll = edit("unroll_factor_outer", &PointwiseParams::unroll_factor_outer),
                             .inner_threads = noted("lparams.bdimx", changed_size(params, ParallelType::TIDx)),
                             .outer_threads = noted("lparams.bdimy", changed_size(params, ParallelType::TIDy))};
  // Any other edit leaves this one possible, so it stands as the user saw it.
  fixed.inner_unroll.value = params.unroll_factor_inner;
  if (is_edited) constraints.fixed = fixed;
}

void constrain(Constraints& constraints, const ReductionParams& params) {
  const ReductionParams before = params.proposed ? *params.proposed->as<ReductionParams>() : ReductionParams();
  bool is_edited = false;
  const auto edit = [&]<class T>(const char* name, T ReductionParams::* field) {
    is_edited |= params.*field != before.*field;
    return Fixed<T>{name, changed(params.*field, before.*field)};
  };
  const ReductionConstraints fixed{.name = "ReductionParams",
                                   .vector_width = edit("vectorization_factor", &ReductionParams::vectorization_factor),
                                   .unroll = edit("unroll_factor", &ReductionParams::unroll_factor),
                                   .threads_per_row = edit("threads_per_row", &ReductionParams::threads_per_row),
                                   .threads_per_block = edit("threads_per_block", &ReductionParams::threads_per_block),
                                   .cluster_size = edit("cluster_size", &ReductionParams::cluster_size),
                                   .is_persistent = edit("is_resident", &ReductionParams::is_resident)};
  if (is_edited) constraints.fixed = fixed;
}

void require_derived_sizes_unchanged(const HeuristicParams& params) {
  for (const auto& [name, type] : kLaunchSizes) {
    const bool is_editable =
        params.isA<PointwiseParams>() && (type == ParallelType::TIDx || type == ParallelType::TIDy);
    NVF_REQUIRE(is_editable || !changed_size(params, type),
                "lparams.{}: for the {} scheduler it follows from the inputs and the other parameters", name,
                params.scheduler_type);
  }
}

LaunchParams sizes_of(const kir::LaunchShape& launch) {
  const auto [y, z] = launch.block_yz;
  return {launch.grid[0], launch.grid[1], launch.grid[2], launch.threads / y / z, y, z};
}

CompileParams merged(const CompileParams& first, const CompileParams& second) {
  return {.index_type = first.index_type ? first.index_type : second.index_type,
          .maxrregcount = changed(first.maxrregcount, CompileParams().maxrregcount).value_or(second.maxrregcount),
          .enable_ptxas_verbose = first.enable_ptxas_verbose || second.enable_ptxas_verbose};
}

const TensorView* first_scheduled_by_hand(const Fusion& fusion) {
  const auto is_bound = [](const IterDomain* id) { return id->getParallelType() != ParallelType::Serial; };
  for (const TensorView* tensor : fusion.allTvs()) {
    if (tensor->hasRoot() || tensor->getLoopDomain() != tensor->getLogicalDomain() ||
        std::ranges::any_of(tensor->getLoopDomain(), is_bound) || tensor->getComputeAtPosition() > 0 ||
        tensor->getMemoryType() == MemoryType::Shared)
      return tensor;
  }
  return nullptr;
}

void require_no_hand_schedule(const Fusion& fusion, SchedulerType type) {
  const TensorView* tensor = first_scheduled_by_hand(fusion);
  NVF_REQUIRE(!tensor, "the {} scheduler plans the whole fusion, but {} is scheduled by hand", type,
              tensor->toString());
}

}  // namespace

SchedulerType scheduler_of(const KernelKind& kind) {
  if (kind.family == Family::Transpose) return Transpose;
  if (kind.family < Family::Transpose) return PointWise;
  if (kind.is_scan) return None;
  if (kind.family == Family::InnerOuterReduction) return InnerOuterPersistent;
  if (kind.passes == 1) return Reduction;
  return kind.family == Family::InnerReduction ? InnerPersistent : OuterPersistent;
}

Schedulers::Schedulers(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, int device)
    : target_(target_for(options, device)), constraints_(options.constraints) {
  check_arguments(fusion, arguments);
  if (const TensorView* tensor = first_scheduled_by_hand(fusion)) {
    made_ = tensor->toString() + " is scheduled by hand";
    return;
  }
  partitioned_ = partition_fusion(fusion, arguments, options, target_, {.may_reorder = false});
  classify(fusion);
}

void Schedulers::classify(const Fusion& fusion) {
  const Graph& graph = partitioned_.graph;
  const Partition& parts = partitioned_.parts;
  const auto makes = [&](std::string_view what, std::vector<SchedulerType> types) {
    made_ = fmt::format("the planner makes {} for these inputs", what);
    compatible_ = std::move(types);
  };
  const auto calls =
      std::ranges::count_if(parts.segments, [&](const Segment& each) { return each.is_library_call(graph); });
  const auto kernels = std::ssize(parts.segments) - calls;
  if (kernels + calls == 0) return makes("no kernel", {NoOp, ExprEval});
  if (kernels == 0) return makes("only library calls", {ExprEval});
  if (!has_one_main_kernel(partitioned_))
    return makes(calls ? "both kernels and library calls" : fmt::format("{} kernels", kernels), {});

  const Workload& work = work_.emplace(workload_of(partitioned_, parts.segments[0]));
  const std::map<SchedulerType, const char*> kernels_of = {
      {PointWise, "a pointwise kernel"},
      {Transpose, "a transposing kernel"},
      {Reduction, "a reduction in one pass"},
      {InnerPersistent, "a kernel of several passes along the innermost axis"},
      {OuterPersistent, "a kernel of several passes along an outer axis"},
      {InnerOuterPersistent, "a kernel that reduces along rows and down columns"}};
  const SchedulerType type = scheduler_of(work.kind());
  if (type == None) return makes("a scanning kernel", {});
  makes(kernels_of.at(type), {type});
  if (type == PointWise && std::ranges::any_of(fusion.exprs(), resizes)) compatible_.push_back(Resize);
  if (type != InnerPersistent && type != OuterPersistent) return;
  // A variance can take one pass too.
  if (Workload paired = work; pair_reductions(graph, paired) && paired.passes().size() == 1)
    compatible_.insert(compatible_.begin(), Reduction);
}

std::pair<bool, std::string> Schedulers::can_schedule(SchedulerType type) const {
  if (std::ranges::count(compatible_, type) != 0) return {true, ""};
  if (type == None) return {false, "`none` names no scheduler"};
  if (type == Matmul) return {false, "the matmul scheduler is left out: matrix products are library calls"};
  const bool lacks_resize = type == Resize && std::ranges::count(compatible_, PointWise) != 0;
  return {false, lacks_resize ? "the fusion has no slice, pad or cat" : made_};
}

std::unique_ptr<HeuristicParams> Schedulers::propose(SchedulerType type) const {
  const auto [can, reason] = can_schedule(type);
  NVF_REQUIRE(can, "the {} scheduler cannot schedule this fusion: {}", type, reason);
  auto params = std::make_unique<HeuristicParams>(type);
  if (work_) {
    const Plan plan = plan_kernel(partitioned_.graph, *work_, target_, constraints_);
    params = params_of(type, partitioned_.graph, plan.work, plan);
    params->lparams = sizes_of(kir::lower(partitioned_.graph, plan).launch);
  }
  params->proposed = params->clone();
  return params;
}

void apply_scheduler(Fusion& fusion, const HeuristicParams& params) {
  require_no_hand_schedule(fusion, params.scheduler_type);
  require_derived_sizes_unchanged(params);
  fusion.manage(kAppliedKey, AppliedScheduler{params.clone()});
}

std::shared_ptr<const HeuristicParams> applied_scheduler(const Fusion& fusion) {
  return fusion.getManagedSafe<AppliedScheduler>(kAppliedKey).value_or(AppliedScheduler()).params;
}

Options options_as_scheduled(const Fusion& fusion, Options options) {
  const std::shared_ptr<const HeuristicParams> params = applied_scheduler(fusion);
  options.auto_schedule = params != nullptr;
  if (params) options.compile_params = merged(options.compile_params, params->cparams);
  if (options.compile_params.enable_ptxas_verbose) options.dump.insert("ptxas_verbose");
  if (!params) return options;
  require_no_hand_schedule(fusion, params->scheduler_type);
  if (params->isA<PointwiseParams>()) constrain(options.constraints, *params->as<PointwiseParams>());
  if (params->isA<ReductionParams>()) constrain(options.constraints, *params->as<ReductionParams>());
  return options;
}

void check_launch(const Fusion& fusion, const Program& program, const LaunchParams& constraints) {
  const std::shared_ptr<const HeuristicParams> params = applied_scheduler(fusion);
  if (program.kernels.empty() || (params && params->lparams == constraints)) return;
  // Any later kernel only adds up the first one's partial totals.
  const LaunchParams sizes = sizes_of(program.kernels[0].printed.launch);
  for (const auto& [name, type] : kLaunchSizes) {
    NVF_REQUIRE(!constraints.hasDim(type) || constraints.getDim(type) == sizes.getDim(type),
                "launch constraint {} is {}, but the schedule makes it {} for these inputs", name,
                constraints.getDim(type), sizes.getDim(type));
  }
}

bool is_scheduled(const Fusion& fusion) { return applied_scheduler(fusion) || first_scheduled_by_hand(fusion); }

}  // namespace nvfuser
