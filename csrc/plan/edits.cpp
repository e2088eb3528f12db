#include "plan/edits.h"

#include <algorithm>
#include <numeric>

#include "plan/plan.h"
#include "plan/traffic.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Unrolled steps: how many a thread takes before more threads are called on, and at most.
constexpr int64_t kComfortableSteps = 16;
constexpr int64_t kMostSteps = 64;

int64_t within(const char* field, std::optional<int64_t> asked, int64_t otherwise, int64_t most, int64_t least = 1) {
  if (!asked) return otherwise;
  NVF_REQUIRE(least <= *asked && *asked <= most, "{}: expected {} to {} for this kernel on this GPU, but got {}", field,
              least, most, *asked);
  return *asked;
}

int64_t power_of_two(const char* field, std::optional<int64_t> asked, int64_t otherwise, int64_t most,
                     int64_t least = 1) {
  const int64_t value = within(field, asked, otherwise, most, least);
  NVF_REQUIRE(!asked || value == floor_pow2(value), "{}: expected a power of two, but got {}", field, value);
  return value;
}

/// The least number of times that this many threads make whole warps.
int64_t to_fill_warps(int64_t threads) { return kWarp / std::gcd(threads, kWarp); }

class Editor {
 public:
  Editor(Plan plan, const Graph& graph, const Workload& work, const Target& target)
      : plan_(std::move(plan)),
        work_(work),
        target_(target),
        traffic_(graph, work),
        threads_per_sm_(plan_.blocks_per_sm * plan_.threads()) {}

  Plan operator()(std::monostate /*none*/) { return plan_; }

  Plan operator()(const PointwiseEdits& edits) {
    NVF_REQUIRE(work_.is_pointwise && work_.transposed.empty(),
                "PointwiseParams: the planner does not make a pointwise kernel for these inputs");
    vectorize(edits.vectorization_factor);
    Tiling& inner = inner_tiling();
    inner.unroll = within("unroll_factor_inner", edits.unroll_factor_inner, inner.unroll, kMostSteps);
    inner.threads = within("lparams.bdimx", edits.bdimx, inner.threads, target_.threads_per_block);
    NVF_REQUIRE(edits.split_block == true || edits.bdimy.value_or(1) == 1, "lparams.bdimy: it needs split_block");
    if (work_.columns > 1) tile_rows(edits);
    NVF_REQUIRE(plan_.threads() % kWarp == 0, "lparams.bdimx: a block must be whole warps of {} threads, but it has {}",
                kWarp, plan_.threads());
    keep_registers();
    if (work_.columns > 1) return plan_;
    for (const auto& [field, is_asked] : {std::pair("split_block", edits.split_block == true),
                                          {"split_grid_y_dim", edits.split_grid_y_dim == true},
                                          {"flip_grid_binding", edits.flip_grid_binding == true},
                                          {"unroll_factor_outer", edits.unroll_factor_outer.value_or(1) != 1}}) {
      NVF_REQUIRE(!is_asked, "{}: it needs a break_point with more than one element after it", field);
    }
    return plan_;
  }

  Plan operator()(const ReductionEdits& edits) {
    NVF_REQUIRE(!work_.is_pointwise && !work_.scan && work_.columns > 1,
                "ReductionParams: the planner does not make a reducing kernel for these inputs");
    vectorize(edits.vectorization_factor);
    const int64_t most_threads = power_of_two("threads_per_block", edits.threads_per_block, target_.threads_per_block,
                                              target_.threads_per_block, kWarp);
    const int64_t block = edits.threads_per_block.value_or(plan_.threads());
    Tiling& columns = plan_.columns;
    columns.idle = 0;
    columns.threads =
        power_of_two("threads_per_row", edits.threads_per_row, std::min(columns.threads, block), most_threads);
    columns.unroll = within("unroll_factor", edits.unroll_factor, columns.unroll, kMostSteps);

    plan_.is_persistent = edits.is_resident.value_or(plan_.is_persistent);
    NVF_REQUIRE(plan_.is_persistent || !work_.row_blocks,
                "is_resident: a kernel that keeps column totals cannot stream its rows");
    const bool keeps_grid = plan_.split == Split::Grid && !plan_.is_persistent && !edits.cluster_size;
    plan_.blocks_per_row = within("cluster_size", edits.cluster_size,
                                  plan_.split == Split::Cluster ? plan_.blocks_per_row : 1, target_.cluster_size);
    if (plan_.is_persistent) cover_row(edits, most_threads);
    if (!plan_.is_persistent || edits.unroll_factor) plan_.rows.unroll = 1;
    plan_.rows.threads = std::max<int64_t>(block / columns.threads, 1);
    plan_.split = plan_.blocks_per_row > 1 ? Split::Cluster : Split::Block;

    keep_registers();
    if (!plan_.blocks_per_sm && !plan_.is_persistent && traffic_.kept_bytes() > 0)
      plan_.blocks_per_sm = blocks_with(kStreamingRegisters, plan_.threads(), target_);
    if (keeps_grid) {
      plan_.blocks_per_row = std::max<int64_t>(parts_with_room(work_, plan_, plan_.blocks_per_sm, target_), 1);
      if (plan_.blocks_per_row > 1) plan_.split = Split::Grid;
    }
    return plan_;
  }

 private:
  bool lanes_are_columns() const { return work_.columns > 1 && work_.columns_are_inner; }
  Tiling& inner_tiling() { return lanes_are_columns() ? plan_.columns : plan_.rows; }

  /// A thread has as many registers as the planner meant it to, whatever the size of its block.
  void keep_registers() {
    if (threads_per_sm_)
      plan_.blocks_per_sm = blocks_with(target_.registers_per_sm / threads_per_sm_, plan_.threads(), target_);
  }

  void vectorize(std::optional<int64_t> asked) {
    int64_t& lanes = inner_tiling().vector_width;
    const int64_t own = lanes;
    lanes = power_of_two("vectorization_factor", asked, own, Node::kVectorBytes / traffic_.widest());
    if (lanes == 1) plan_.peeled_for.reset();
    const char* symbol = lanes_are_columns() ? Workload::kColumn : Workload::kRow;
    const int64_t extent = lanes_are_columns() ? work_.columns : work_.rows;
    NVF_REQUIRE(lanes <= own || (lanes <= extent && traffic_.suits_vectors(symbol, extent, lanes)),
                "vectorization_factor: vectors of {} elements would be misaligned or not contiguous in these tensors",
                lanes);
  }

  void tile_rows(const PointwiseEdits& edits) {
    constexpr int64_t kSplitBlock = 128;
    Tiling& columns = plan_.columns;
    Tiling& rows = plan_.rows;
    const bool splits = edits.split_block == true;
    if (!edits.bdimx) {
      const int64_t useful = ceil_pow2(ceil_div(work_.columns, columns.vector_width * columns.unroll));
      columns.threads = splits ? std::clamp(useful, to_fill_warps(edits.bdimy.value_or(kWarp)), kWarp)
                               : std::min(std::max(useful, kWarp), columns.threads);
    }
    if (splits) {
      const int64_t room = target_.threads_per_block / columns.threads;
      NVF_REQUIRE(room > 1, "split_block: lparams.bdimx of {} leaves no threads for other rows", columns.threads);
      const int64_t own = round_up(std::max<int64_t>(kSplitBlock / columns.threads, 2), to_fill_warps(columns.threads));
      rows.threads = within("lparams.bdimy", edits.bdimy, std::min(own, room), room);
    }
    rows.unroll = within("unroll_factor_outer", edits.unroll_factor_outer, 1, kMostSteps / columns.unroll);
    // A thread finds the shift of one row.
    if (rows.unroll > 1) plan_.peeled_for.reset();
    plan_.blocks_per_row = 1;
    plan_.blocks_per_row = plan_.column_iterations(work_);

    plan_.folds_grid_y = edits.split_grid_y_dim == true;
    if (edits.flip_grid_binding == true) {
      plan_.grid_order = GridOrder::RowsInX;
    } else if (edits.break_point || plan_.folds_grid_y) {
      plan_.grid_order = GridOrder::ColumnsInX;
    }
    plan_.folds_grid_y |= plan_.pointwise_grid(work_)[1] > kMostGridY;
  }

  /// Makes one tile of each block's part of a row, by whichever means were left to us.
  void cover_row(const ReductionEdits& edits, int64_t most_threads) {
    Tiling& columns = plan_.columns;
    const int64_t steps = edits.unroll_factor.value_or(kComfortableSteps);
    columns.unroll = 1;
    const auto needed = [&] { return plan_.column_iterations(work_); };
    while (needed() > steps && !edits.threads_per_row && 2 * columns.threads <= most_threads) columns.threads *= 2;
    while (needed() > steps && edits.is_resident && !edits.cluster_size &&
           2 * plan_.blocks_per_row <= target_.cluster_size)
      plan_.blocks_per_row *= 2;
    const int64_t most_steps = edits.unroll_factor.value_or(kMostSteps);
    NVF_REQUIRE(needed() <= most_steps,
                "is_resident: a row has {} elements, but cluster_size {} x threads_per_row {} x unroll_factor {} x {} "
                "lanes hold fewer; raise one of those, or set is_resident to false",
                work_.columns, plan_.blocks_per_row, columns.threads, most_steps, columns.vector_width);
    columns.unroll = edits.unroll_factor.value_or(needed());
  }

  Plan plan_;
  const Workload& work_;
  const Target& target_;
  Traffic traffic_;
  /// In the planner's own plan; 0 if that leaves it to the compiler.
  int64_t threads_per_sm_;
};

}  // namespace

bool has_one_main_kernel(const Graph& graph, const Partition& parts) {
  if (parts.segments.empty() || parts.segments[0].is_library_call(graph)) return false;
  return std::all_of(parts.segments.begin() + 1, parts.segments.end(), [&](const Segment& segment) {
    return std::ranges::any_of(segment.accesses, [&](const Access& access) {
      return !access.is_write && graph[access.node].kind == NodeKind::Partial;
    });
  });
}

Plan edited(Plan plan, const PlanEdits& edits, const Graph& graph, const Workload& work, const Target& target) {
  if (std::holds_alternative<std::monostate>(edits)) return plan;
  return std::visit(Editor(std::move(plan), graph, work, target), edits);
}

}  // namespace nvfuser
