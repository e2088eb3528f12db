#include "upstream/heuristics.h"

#include <algorithm>

#include "compiler/kernel_writer.h"
#include "driver/gpu.h"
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
    params->break_point = break_point_of(graph, work);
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

PlanEdits edits_of(const PointwiseParams& params) {
  // Without a proposal, every field is the user's.
  const PointwiseParams* before = params.proposed ? params.proposed->as<PointwiseParams>() : nullptr;
  const auto edit = [&](auto field) { return before ? changed(params.*field, before->*field) : params.*field; };
  PointwiseEdits edits{.break_point = edit(&PointwiseParams::break_point),
                       .split_block = edit(&PointwiseParams::split_block),
                       .split_grid_y_dim = edit(&PointwiseParams::split_grid_y_dim),
                       .flip_grid_binding = edit(&PointwiseParams::flip_grid_binding),
                       .vectorization_factor = edit(&PointwiseParams::vectorization_factor),
                       .unroll_factor_inner = edit(&PointwiseParams::unroll_factor_inner),
                       .unroll_factor_outer = edit(&PointwiseParams::unroll_factor_outer),
                       .bdimx = changed_size(params, ParallelType::TIDx),
                       .bdimy = changed_size(params, ParallelType::TIDy)};
  if (edits == PointwiseEdits()) return {};
  // Any other edit leaves this one possible, so it stands as the user saw it.
  edits.unroll_factor_inner = params.unroll_factor_inner;
  return edits;
}

PlanEdits edits_of(const ReductionParams& params) {
  const ReductionParams before = params.proposed ? *params.proposed->as<ReductionParams>() : ReductionParams();
  const ReductionEdits edits{.vectorization_factor = changed(params.vectorization_factor, before.vectorization_factor),
                             .unroll_factor = changed(params.unroll_factor, before.unroll_factor),
                             .threads_per_row = changed(params.threads_per_row, before.threads_per_row),
                             .threads_per_block = changed(params.threads_per_block, before.threads_per_block),
                             .cluster_size = changed(params.cluster_size, before.cluster_size),
                             .is_resident = changed(params.is_resident, before.is_resident)};
  return edits == ReductionEdits() ? PlanEdits() : edits;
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
    : target_(target_for(options, device)), hints_(options.hints) {
  check_arguments(fusion, arguments);
  if (const TensorView* tensor = first_scheduled_by_hand(fusion)) {
    made_ = tensor->toString() + " is scheduled by hand";
    return;
  }
  outline_ = outline(fusion, arguments, options, target_);
  classify(fusion);
}

void Schedulers::classify(const Fusion& fusion) {
  const auto& [graph, parts] = outline_;
  const auto makes = [&](std::string_view what, std::vector<SchedulerType> types) {
    made_ = fmt::format("the planner makes {} for these inputs", what);
    compatible_ = std::move(types);
  };
  const auto calls =
      std::ranges::count_if(parts.segments, [&](const Segment& each) { return each.is_library_call(outline_.graph); });
  const auto kernels = std::ssize(parts.segments) - calls;
  if (kernels + calls == 0) return makes("no kernel", {NoOp, ExprEval});
  if (kernels == 0) return makes("only library calls", {ExprEval});
  if (!has_one_main_kernel(graph, parts))
    return makes(calls ? "both kernels and library calls" : fmt::format("{} kernels", kernels), {});

  const Workload& work = work_.emplace(flatten(graph, parts, parts.segments[0], std::nullopt, true));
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
    Workload work = *work_;
    const Options quiet;
    Dump dump(quiet.dump);
    const auto [plan, printed] = KernelWriter{outline_.graph, target_, quiet.compile_params, dump}.fitted(work, hints_);
    params = params_of(type, outline_.graph, work, plan);
    params->lparams = sizes_of(printed.launch);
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
  if (params->isA<PointwiseParams>()) options.hints.edits = edits_of(*params->as<PointwiseParams>());
  if (params->isA<ReductionParams>()) options.hints.edits = edits_of(*params->as<ReductionParams>());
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
