#include "upstream/parameter_translation.h"

#include "support/require.h"
#include "upstream/matmul_translation.h"
#include "upstream/reduction_translation.h"

namespace nvfuser {
namespace {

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

}  // namespace

std::unique_ptr<HeuristicParams> params_of(SchedulerType type, const Graph& graph, const Plan& plan) {
  if (type == SchedulerType::Transpose) return std::make_unique<HeuristicParams>(type);
  if (!plan.work.is_pointwise) return reduction_params_of(type, plan);
  auto params = std::make_unique<PointwiseParams>(type);
  params->break_point = row_axes_of(graph, plan.work);
  params->vectorization_factor = plan.rows.vector_width * plan.columns.vector_width;
  params->unroll_factor_inner = plan.rows.unroll * plan.columns.unroll;
  return params;
}

void add_edits(Constraints& constraints, const HeuristicParams& params) {
  if (params.isA<PointwiseParams>()) constrain(constraints, *params.as<PointwiseParams>());
  if (params.isA<MatmulParams>()) constraints.fixed = constraints_of(*params.as<MatmulParams>());
  if (!params.isA<ReductionParams>()) return;
  if (const auto fixed = constraints_of(*params.as<ReductionParams>())) constraints.fixed = *fixed;
}

void require_derived_sizes_unchanged(const HeuristicParams& params) {
  for (const auto& [name, type] : kLaunchSizes) {
    const bool has_threads = params.isA<PointwiseParams>() || (params.isA<ReductionParams>() && params.proposed);
    const bool is_editable = has_threads && (type == ParallelType::TIDx || type == ParallelType::TIDy);
    NVF_REQUIRE(is_editable || !changed_size(params, type),
                "lparams.{}: for the {} scheduler it follows from the inputs and the other parameters", name,
                params.scheduler_type);
  }
}

LaunchParams launch_params_of(const kir::LaunchShape& launch) {
  const auto [y, z] = launch.block_yz;
  return {launch.grid[0], launch.grid[1], launch.grid[2], launch.threads / y / z, y, z};
}

CompileParams merged(const CompileParams& first, const CompileParams& second) {
  return {.index_type = first.index_type ? first.index_type : second.index_type,
          .maxrregcount = changed(first.maxrregcount, CompileParams().maxrregcount).value_or(second.maxrregcount),
          .enable_ptxas_verbose = first.enable_ptxas_verbose || second.enable_ptxas_verbose,
          .device = first.device ? first.device : second.device};
}

}  // namespace nvfuser
