#include "upstream/classification.h"

#include <algorithm>
#include <utility>

#include "executor/devices.h"
#include "graph/generated_products.h"
#include "lower/lower.h"
#include "support/require.h"
#include "upstream/applied_schedule.h"
#include "upstream/matmul_translation.h"
#include "upstream/parameter_translation.h"

namespace nvfuser {
namespace {

using enum SchedulerType;

Target target_for(const Options& options, int device) {
  if (options.target) return *options.target;
  return device_at(device).planned_target();
}

bool resizes(const Expr* expr) {
  return expr->kind() == OpKind::Slice || expr->kind() == OpKind::Pad || expr->kind() == OpKind::Cat;
}

bool has_product(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return is_product_call(node) || node.kind == NodeKind::Product || node.kind == NodeKind::Matmul;
  });
}

}  // namespace

SchedulerType scheduler_of(const KernelKind& kind) {
  if (kind.family == Family::Product) return Matmul;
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
  why_not_matmul_ = try_matmul(fusion, arguments, options);
  if (!with_matmul_) return;
  // A sum of a mul is still a reduction too.
  if (has_product(partitioned_.graph)) compatible_.clear();
  compatible_.insert(compatible_.begin(), Matmul);
}

std::string_view Schedulers::try_matmul(const Fusion& fusion, std::span<const Argument> arguments, Options options) {
  constexpr std::string_view kNoProduct =
      "the fusion has no matmul or linear, nor a sum of a mul of broadcast 16-bit operands, with axes in the order "
      "batch, M, N, that is cast straight back to their type";
  const Graph& planned = partitioned_.graph;
  const auto sums_a_mul = [&](const Node& node) {
    return node.reduces_by("sum") && planned[node.operands[0]].computes("mul");
  };
  const bool is_called = has_product(planned);
  if (!is_called && std::ranges::none_of(planned.nodes, sums_a_mul)) return kNoProduct;
  const bool may_use_library = std::exchange(options.matmul_expr_eval, false);
  options.constraints.fixed = MatmulConstraints();
  Partitioned cut = partition_fusion(fusion, arguments, options, target_, {});
  if (!has_product(cut.graph)) return kNoProduct;
  if (const std::string_view fault = why_not_one_matmul(cut); !fault.empty()) return fault;
  const MatmulPlan plan = plan_matmul(cut.graph, cut.parts, cut.parts.segments[0], target_, {});
  const bool is_alone = plan.work.results.size() == 1 && cut.graph[plan.work.results[0].node].kind == NodeKind::Matmul;
  if (is_alone && is_called && may_use_library)
    return "the library runs a product that has no epilogue, unless matmul_expr_eval is disabled";
  with_matmul_ = std::move(cut);
  return {};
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
  // Upstream's programs ask for the scheduler that it has for products.
  if (kernels == 1 && calls == 0 && (parts.segments[0].form == Form::Product || parts.segments[0].form == Form::Matmul))
    return makes("a product's kernel", {ExprEval});
  if (kernels == 1 && calls == 0 && parts.segments[0].form == Form::Attention) return makes("attention's kernel", {});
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
  if (Workload online = work; join_online_reductions(graph, online) && online.passes().size() == 1)
    compatible_.insert(compatible_.begin(), Reduction);
}

std::pair<bool, std::string> Schedulers::can_schedule(SchedulerType type) const {
  if (std::ranges::count(compatible_, type) != 0) return {true, ""};
  if (type == None) return {false, "`none` names no scheduler"};
  if (type == Matmul && !why_not_matmul_.empty()) return {false, std::string(why_not_matmul_)};
  if (compatible_ == std::vector{Matmul}) return {false, "the fusion is one product and its epilogue"};
  const bool lacks_resize = type == Resize && std::ranges::count(compatible_, PointWise) != 0;
  return {false, lacks_resize ? "the fusion has no slice, pad or cat" : made_};
}

std::unique_ptr<HeuristicParams> Schedulers::propose(SchedulerType type) const {
  const auto [can, reason] = can_schedule(type);
  NVF_REQUIRE(can, "the {} scheduler cannot schedule this fusion: {}", type, reason);
  auto params = std::make_unique<HeuristicParams>(type);
  if (type == Matmul && with_matmul_) {
    const auto& [graph, parts, argument_count, choices] = *with_matmul_;
    const MatmulPlan plan = plan_matmul(graph, parts, parts.segments[0], target_, {.fixed = MatmulConstraints()});
    params = params_of(plan);
    params->lparams = launch_params_of(kir::lower(graph, plan).launch);
  } else if (work_) {
    const Plan plan = plan_kernel(partitioned_.graph, *work_, target_, constraints_);
    params = params_of(type, partitioned_.graph, plan);
    params->lparams = launch_params_of(kir::lower(partitioned_.graph, plan).launch);
  }
  params->proposed = params->clone();
  return params;
}

}  // namespace nvfuser
