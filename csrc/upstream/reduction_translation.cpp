// Upstream's "inner reduction" is the one reduced axis, wherever it lies in memory, so it is our columns. Its "iter
// dom" is our rows, and its "outer reduction" is the partial sums of a kernel that reduces both ways.

#include "upstream/reduction_translation.h"

#include <set>

#include "support/require.h"

namespace nvfuser {
namespace {

using Params = ReductionParams;
using enum ParallelType;

void describe_in_upstreams_fields(Params& params, const Plan& plan) {
  const bool is_inner = plan.work.columns_are_inner;
  const Tiling& columns = plan.columns;
  const Tiling& rows = plan.rows;
  params.fastest_dim = is_inner;
  params.persistent_kernel = plan.is_persistent && plan.work.passes().size() > 1;
  params.static_bdimx = params.static_bdimy = true;

  params.cross_block_inner_reduction = columns.threads > 1;
  params.block_dim_inner_reduction = columns.threads == 1 ? Serial : is_inner ? TIDx : TIDy;
  params.cross_grid_inner_reduction = plan.blocks_per_row > 1;
  params.grid_dim_inner_reduction = plan.blocks_per_row > 1 ? BIDy : Serial;
  params.vectorize_inner_reduction = columns.vector_width > 1;
  params.unroll_factor_inner_reduction = is_inner || params.persistent_kernel ? columns.vector_width : columns.unroll;
  if (params.persistent_kernel) params.batches_per_block_inner_reduction = columns.unroll;
  if (is_inner && !params.persistent_kernel) params.unroll_factor_top_of_vectorization = columns.unroll;

  params.multiple_reds_per_blk = rows.threads > 1;
  params.block_dim_iter_dom = rows.threads == 1 ? Serial : is_inner ? TIDy : TIDx;
  params.grid_dim_iter_dom = BIDx;
  params.vectorize_iter_dom = rows.vector_width > 1;
  params.unroll_factor_iter_dom = is_inner ? rows.unroll : rows.vector_width;

  params.combined_inner_outer = params.cross_grid_outer_reduction = plan.work.row_blocks != 0;
  if (params.combined_inner_outer) params.grid_dim_outer_reduction = BIDx;
}

class Translator {
 public:
  explicit Translator(const Params& params)
      : params_(params), before_(params.proposed ? *params.proposed->as<Params>() : Params()) {}

  std::optional<ReductionConstraints> run() && {
    take(fixed_.vector_width, "vectorization_factor", &Params::vectorization_factor);
    take(fixed_.unroll, "unroll_factor", &Params::unroll_factor);
    take(fixed_.threads_per_row, "threads_per_row", &Params::threads_per_row);
    take(fixed_.threads_per_block, "threads_per_block", &Params::threads_per_block);
    take(fixed_.cluster_size, "cluster_size", &Params::cluster_size);
    take(fixed_.is_persistent, "is_resident", &Params::is_resident);
    // What upstream's fields mean depends on the kind of kernel, which only a proposal says.
    if (params_.proposed) {
      take_loops();
      take_threads();
    }
#define NVF_FIELD(Type, name, initial) refuse_unless_taken(#name, &Params::name);
#include "upstream/reduction_fields.def"
#undef NVF_FIELD
    return taken_.empty() ? std::nullopt : std::optional(fixed_);
  }

 private:
  template <class T>
  bool is_edited(T Params::* field) const {
    return params_.*field != before_.*field;
  }

  template <class T>
  void fix(Fixed<T>& choice, const char* name, T value) {
    NVF_REQUIRE(choice.value.value_or(value) == value, "{}: it asks for {}, but {} asks for {}", name, value,
                choice.name, choice.value.value_or(value));
    choice = {name, value};
    taken_.insert(name);
  }

  template <class T>
  void take(Fixed<T>& choice, const char* name, T Params::* field) {
    if (*choice.name == '\0') choice.name = name;
    if (is_edited(field)) fix(choice, name, params_.*field);
  }

  /// A flag says whether upstream's factor is a vector. If it is turned off, the factor is only unrolled.
  void take_vector(const char* flag_name, bool Params::* flag, const char* name, int64_t Params::* factor,
                   Fixed<int64_t>& unrolled) {
    if (!is_edited(flag) && !is_edited(factor)) return;
    taken_.insert(flag_name);
    fix(fixed_.vector_width, is_edited(factor) ? name : flag_name, params_.*flag ? params_.*factor : 1);
    if (!(params_.*flag) && is_edited(factor)) fix(unrolled, name, params_.*factor);
  }

  void take_loops() {
    if (before_.scheduler_type != SchedulerType::Reduction)
      take(fixed_.is_persistent, "persistent_kernel", &Params::persistent_kernel);
    if (params_.persistent_kernel)
      take(fixed_.unroll, "batches_per_block_inner_reduction", &Params::batches_per_block_inner_reduction);
    if (before_.fastest_dim) {
      take_vector("vectorize_inner_reduction", &Params::vectorize_inner_reduction, "unroll_factor_inner_reduction",
                  &Params::unroll_factor_inner_reduction, fixed_.unroll);
      if (!params_.persistent_kernel)
        take(fixed_.unroll, "unroll_factor_top_of_vectorization", &Params::unroll_factor_top_of_vectorization);
      take(fixed_.row_unroll, "unroll_factor_iter_dom", &Params::unroll_factor_iter_dom);
    } else {
      take_vector("vectorize_iter_dom", &Params::vectorize_iter_dom, "unroll_factor_iter_dom",
                  &Params::unroll_factor_iter_dom, fixed_.row_unroll);
      if (!params_.persistent_kernel)
        take(fixed_.unroll, "unroll_factor_inner_reduction", &Params::unroll_factor_inner_reduction);
    }
  }

  std::optional<int64_t> edited_size(ParallelType type) const {
    const int64_t size = params_.lparams.getRawVal(type);
    return params_.lparams.hasDim(type) && size != before_.lparams.getRawVal(type) ? std::optional(size) : std::nullopt;
  }

  /// Whether a side has several threads or blocks is a flag, and which index counts them follows from that.
  void take_flag(const char* name, bool Params::* flag, const char* index_name, ParallelType Params::* index,
                 ParallelType own, Fixed<int64_t>& count) {
    if (params_.*index == (params_.*flag ? own : Serial)) taken_if_edited(index_name, index);
    if (!is_edited(flag)) return;
    if (!(params_.*flag)) return fix(count, name, int64_t{1});
    NVF_REQUIRE(count.value > 1, "{}: say how many too, in {}", name, count.name);
    taken_.insert(name);
  }

  template <class T>
  void taken_if_edited(const char* name, T Params::* field) {
    if (is_edited(field)) taken_.insert(name);
  }

  void take_threads() {
    const ParallelType along = before_.fastest_dim ? TIDx : TIDy;
    const ParallelType across = before_.fastest_dim ? TIDy : TIDx;
    const auto name_of = [](ParallelType type) { return type == TIDx ? "lparams.bdimx" : "lparams.bdimy"; };
    Fixed<int64_t> rows{name_of(across)};
    if (const auto size = edited_size(along)) fix(fixed_.threads_per_row, name_of(along), *size);
    if (const auto size = edited_size(across)) fix(rows, name_of(across), *size);
    take_flag("cross_block_inner_reduction", &Params::cross_block_inner_reduction, "block_dim_inner_reduction",
              &Params::block_dim_inner_reduction, along, fixed_.threads_per_row);
    take_flag("multiple_reds_per_blk", &Params::multiple_reds_per_blk, "block_dim_iter_dom",
              &Params::block_dim_iter_dom, across, rows);
    take_flag("cross_grid_inner_reduction", &Params::cross_grid_inner_reduction, "grid_dim_inner_reduction",
              &Params::grid_dim_inner_reduction, BIDy, fixed_.cluster_size);
    if (!rows.value) return;
    const int64_t per_row = fixed_.threads_per_row.value.value_or(before_.threads_per_row);
    fixed_.threads_per_row.value = per_row;
    fix(fixed_.threads_per_block, rows.name, per_row * *rows.value);
  }

  template <class T>
  void refuse_unless_taken(const char* name, T Params::* field) const {
    NVF_REQUIRE(!is_edited(field) || taken_.contains(name),
                "{}: this kernel cannot honour a change of it; the manual lists the fields that can be changed", name);
  }

  const Params& params_;
  Params before_;
  ReductionConstraints fixed_{.name = "ReductionParams"};
  std::set<std::string_view> taken_;
};

}  // namespace

std::unique_ptr<ReductionParams> reduction_params_of(SchedulerType type, const Plan& plan) {
  auto params = std::make_unique<ReductionParams>(type);
  params->vectorization_factor = plan.rows.vector_width * plan.columns.vector_width;
  params->unroll_factor = plan.columns.unroll;
  params->threads_per_row = plan.columns.threads;
  params->threads_per_block = plan.threads();
  params->cluster_size = plan.split == Split::Cluster ? plan.blocks_per_row : 1;
  params->is_resident = plan.is_persistent;
  describe_in_upstreams_fields(*params, plan);
  return params;
}

std::optional<ReductionConstraints> constraints_of(const ReductionParams& params) { return Translator(params).run(); }

}  // namespace nvfuser
