#include "plan/plan.h"

#include <algorithm>

#include "plan/general.h"
#include "plan/runs.h"
#include "plan/staging.h"
#include "plan/traffic.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {

Plan make_plan(const Graph& graph, Workload work, const Choices& choices) {
  if (choices.is_online) join_online_reductions(graph, work);
  if (choices.transposes) work.transposed = Traffic(graph, work).loads_down_rows();
  Plan plan{choices, std::move(work)};
  if (plan.peels) plan.peeled_for = Traffic(graph, plan.work).misaligned_rows();
  if (plan.prefetches || plan.early_blocks) plan.prefetched_loads = prefetchable_loads(graph, plan.work);
  if (plan.reads_back) read_back_results(graph, plan.work);
  if (plan.keeps_values) plan.kept = values_to_keep(graph, plan.work);
  if (plan.stages > 0) plan.staged_loads = stageable_loads(graph, plan.work, choices);
  plan.shared_bytes = exchanged_bytes(graph, plan.work, choices) +
                      (plan.stages + plan.persistent_tiles) * staged_tile_bytes(plan.work, choices, plan.staged_loads);
  return plan;
}

int64_t Plan::launches() const {
  return split == Split::Grid ? 1 + std::ranges::max(work.variations, {}, &Variation::phase).phase : 1;
}

int64_t Plan::tiles_between_pivots() const {
  return ceil_pow2(ceil_div(fitted::kElementsBetweenPivots, columns.unroll * columns.vector_width));
}

ReductionGroup row_group(const Workload& work, const Choices& choices) {
  return {.stride = work.columns_are_inner ? 1 : choices.rows.threads,
          .size = choices.columns.threads,
          .block_threads = choices.threads(),
          .accumulators = choices.rows.unroll * choices.rows.vector_width,
          .split = choices.split,
          .blocks_per_row = choices.blocks_per_row,
          .is_in_loop = work.row_blocks != 0,
          .regroups = choices.regroups_rows,
          .most_threads = choices.most_threads};
}

ReductionGroup column_group(const Workload& work, const Choices& choices) {
  return {.stride = work.columns_are_inner ? choices.columns.threads : 1,
          .size = choices.rows.threads,
          .block_threads = choices.threads(),
          .accumulators = choices.columns.unroll * choices.columns.vector_width * choices.rows.vector_width,
          .regroups = choices.regroups_columns};
}

Traced row_blocks_of(const Workload& work, const Choices& choices) {
  return work.row_blocks ? Traced(work.row_blocks) : ceil_div(work.rows, choices.rows.tile());
}

std::array<Traced, 3> grid_of(const Workload& work, const Choices& choices) {
  const Traced row_tiles = row_blocks_of(work, choices);
  const Traced column_tiles = choices.blocks_per_row;
  if (!is_pointwise_in_rows(work)) return {row_tiles, column_tiles, 1};
  if (choices.grid_order == GridOrder::Flat) return {row_tiles * column_tiles, 1, 1};
  const bool has_rows_in_x = choices.grid_order == GridOrder::RowsInX;
  const Traced y = has_rows_in_x ? column_tiles : row_tiles;
  const Traced z = choices.folds_grid_y ? ceil_div(y, kMostGridY) : Traced(1);
  return {has_rows_in_x ? row_tiles : column_tiles, ceil_div(y, z), z};
}

int64_t exchanged_bytes(const Graph& graph, const Workload& work, const Choices& choices) {
  const ReductionGroup rows = row_group(work, choices);
  const auto size_of = [&](ValueId id) -> int64_t { return dataTypeSize(work.flow[id].dtype); };
  int64_t bytes = 0;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& value = work.flow[id];
    if (value.kind == FlowKind::Partial) bytes += column_group(work, choices).shared_bytes(size_of(id));
    if (value.kind == FlowKind::Reduce && !work.is_online(id))
      bytes += rows.shared_bytes((graph[value.node].is_mean() ? kAverageFields : 1) * size_of(id));
  }
  for (const OnlineSoftmax& softmax : work.softmaxes)
    bytes += rows.shared_bytes(OnlineSoftmax::kFields * size_of(softmax.sum));
  for (const Moments& moments : work.moments) bytes += rows.shared_bytes(Moments::kFields * size_of(moments.of));
  if (work.scan) bytes += buffer_bytes(choices.columns.unroll * rows.warps() * rows.results(), size_of(*work.scan));
  for (const ValueId id : work.transposed)
    bytes += buffer_bytes(columns_spanned(choices) * transposed_pitch(choices, work.flow[id].dtype), size_of(id));
  return bytes + (choices.moves_runs ? bytes_of_runs(graph, work, choices) : 0);
}

std::optional<std::string> fault_in(const Plan& plan, const Target& target) {
  const Workload& work = plan.work;
  const auto is_pow2 = [](int64_t number) { return number == floor_pow2(number); };
  const bool is_reduced = !work.is_pointwise;
  const Tiling& inner = is_reduced ? plan.columns : plan.rows;
  const std::initializer_list<std::pair<bool, const char*>> rules = {
      {plan.threads() % kWarp == 0 && plan.threads() <= target.threads_per_block,
       "a block is whole warps, within the limit"},
      {plan.rows.vector_width == 1 || plan.columns.vector_width == 1, "vectors run along only one side"},
      {work.least_vector_width == 1 || (inner.vector_width % work.least_vector_width == 0 && !plan.peels &&
                                        (is_reduced ? work.columns : work.rows) % inner.vector_width == 0),
       "neighbours that are combined lie in one whole vector"},
      {!is_reduced || (is_pow2(plan.rows.threads) && is_pow2(plan.columns.threads)),
       "reductions take powers of two of threads"},
      {!plan.is_persistent || plan.column_iterations() <= 1, "persistent blocks cover a whole row between them"},
      {is_reduced ? (plan.split == Split::Block) == (plan.blocks_per_row == 1) : plan.split == Split::Block,
       "the blocks that reduce a row are a cluster or the grid"},
      {plan.split != Split::Cluster || plan.blocks_per_row <= target.cluster_size, "a cluster is within the limit"},
      {plan.split != Split::Grid || !plan.is_persistent, "no register outlasts a launch"},
      {!plan.transposes || (work.family() == Family::InnerReduction && plan.is_persistent && !work.scan &&
                            plan.split == Split::Block && plan.columns.idle == 0),
       "a reduction that transposes keeps whole rows in the registers of one block"},
      {!plan.moves_runs || (work.family() == Family::InnerReduction && plan.is_persistent && plan.blocks_per_row == 1 &&
                            !work.scan && !plan.most_threads && plan.columns.vector_width == 1 &&
                            plan.columns.idle == 0 && plan.rows.tile() % Node::kVectorBytes == 0),
       "a block that moves runs takes single elements of whole rows, which start at a whole vector"},
      {!work.scan || plan.split == Split::Block, "one block scans a row"},
      {!work.row_blocks || plan.is_persistent, "a kernel with partial sums does not stream its rows"},
      {!plan.prefetches || work.row_blocks, "only blocks that loop over the rows prefetch"},
      {plan.peels == plan.peeled_for.has_value(), "only misaligned rows are peeled"},
      {!plan.peels || plan.rows.unroll == 1, "a thread finds the ends of only one peeled row"},
      {plan.is_persistent ? plan.stages == 0 && !plan.reads_back : !plan.keeps_values,
       "streamed rows are staged or read back, and persistent ones keep values"},
      {plan.stages == 0 ? plan.persistent_tiles == 0
                        : plan.stages > 1 && !plan.staged_loads.empty() && target.has_async_copies(),
       "a pipeline has two stages or more, and loads that can be copied asynchronously"},
      {plan.split != Split::Grid || plan.persistent_tiles == 0, "no shared memory outlasts a launch"},
      {!plan.regroups_rows || row_group(work, plan).can_regroup(), "the threads of a row can regroup"},
      {!plan.regroups_columns || column_group(work, plan).can_regroup(), "the threads of a column can regroup"},
      {!plan.uses_dependent_launch || target.has_dependent_launch(), "the GPU has programmatic dependent launch"},
      {!plan.early_blocks || plan.uses_dependent_launch, "only a kernel that starts early has early blocks"},
      {!plan.most_threads ||
           (can_be_general(work, plan) && plan.rows.unroll == 1 && plan.threads() <= plan.most_threads),
       "a general kernel keeps whole rows in the registers of one block"},
      {plan.shared_bytes <= target.shared_bytes_per_block || plan.threads() == kWarp,
       "shared memory is within the limit"},
  };
  for (const auto& [holds, rule] : rules) {
    if (!holds) return fmt::format("{} breaks the rule that {}", plan.to_string(), rule);
  }
  return std::nullopt;
}

}  // namespace nvfuser
