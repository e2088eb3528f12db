#include <algorithm>
#include <numeric>

#include "plan/families/families.h"
#include "plan/plan.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

int64_t within(const Fixed<int64_t>& asked, int64_t otherwise, int64_t most, int64_t least = 1) {
  if (!asked.value) return otherwise;
  NVF_REQUIRE(least <= *asked.value && *asked.value <= most,
              "{}: expected {} to {} for this kernel on this GPU, but got {}", asked.name, least, most, *asked.value);
  return *asked.value;
}

int64_t power_of_two(const Fixed<int64_t>& asked, int64_t otherwise, int64_t most, int64_t least = 1) {
  const int64_t value = within(asked, otherwise, most, least);
  NVF_REQUIRE(!asked.value || value == floor_pow2(value), "{}: expected a power of two, but got {}", asked.name, value);
  return value;
}

/// The least number of times that this many threads make whole warps.
int64_t to_fill_warps(int64_t threads) { return kWarp / std::gcd(threads, kWarp); }

class Constrainer {
 public:
  Constrainer(const Choices& choices, const Problem& problem)
      : choices_(choices),
        problem_(problem),
        work_(problem.work),
        target_(problem.target),
        threads_per_sm_(choices.blocks_per_sm * choices.threads()) {}

  Choices operator()(const PointwiseConstraints& fixed) {
    NVF_REQUIRE(work_.is_pointwise && work_.transposed.empty(),
                "{}: the planner does not make a pointwise kernel for these inputs", fixed.name);
    vectorize(fixed.vector_width);
    Tiling& inner = inner_tiling();
    inner.unroll = within(fixed.inner_unroll, inner.unroll, fitted::kMostFixedUnroll);
    inner.threads = within(fixed.inner_threads, inner.threads, problem_.most_threads);
    NVF_REQUIRE(fixed.block_has_rows.value == true || fixed.outer_threads.value.value_or(1) == 1, "{}: it needs {}",
                fixed.outer_threads.name, fixed.block_has_rows.name);
    if (work_.columns > 1) tile_rows(fixed);
    NVF_REQUIRE(choices_.threads() % kWarp == 0, "{}: a block must be whole warps of {} threads, but it has {}",
                fixed.inner_threads.name, kWarp, choices_.threads());
    keep_registers();
    if (work_.columns > 1) return choices_;
    const Fixed<bool> unrolls_rows{fixed.outer_unroll.name, fixed.outer_unroll.value.value_or(1) != 1};
    for (const auto& [name, is_asked] : {fixed.block_has_rows, fixed.folds_grid_y, fixed.has_rows_in_x, unrolls_rows})
      NVF_REQUIRE(is_asked != true, "{}: it needs a {} with more than one element after it", name, fixed.row_axes.name);
    return choices_;
  }

  Choices operator()(const ReductionConstraints& fixed) {
    NVF_REQUIRE(!work_.is_pointwise && !work_.scan && work_.columns > 1,
                "{}: the planner does not make a reducing kernel for these inputs", fixed.name);
    vectorize(fixed.vector_width);
    const int64_t most_threads =
        power_of_two(fixed.threads_per_block, problem_.most_threads, problem_.most_threads, kWarp);
    const int64_t block = fixed.threads_per_block.value.value_or(choices_.threads());
    Tiling& columns = choices_.columns;
    columns.idle = 0;
    columns.threads = power_of_two(fixed.threads_per_row, std::min(columns.threads, block), most_threads);
    columns.unroll = within(fixed.unroll, columns.unroll, fitted::kMostFixedUnroll);

    choices_.is_persistent = fixed.is_persistent.value.value_or(choices_.is_persistent);
    NVF_REQUIRE(choices_.is_persistent || !work_.row_blocks,
                "{}: a kernel that keeps partial sums of its columns cannot stream its rows", fixed.is_persistent.name);
    const bool keeps_grid = choices_.split == Split::Grid && !choices_.is_persistent && !fixed.cluster_size.value;
    choices_.blocks_per_row = within(fixed.cluster_size, choices_.split == Split::Cluster ? choices_.blocks_per_row : 1,
                                     target_.cluster_size);
    if (choices_.is_persistent) cover_row(fixed, most_threads);
    if (!choices_.is_persistent || fixed.unroll.value) choices_.rows.unroll = 1;
    const bool may_unroll_rows = choices_.is_persistent && !choices_.peels && !work_.row_blocks;
    choices_.rows.unroll =
        within(fixed.row_unroll, choices_.rows.unroll,
               may_unroll_rows ? std::max<int64_t>(fitted::kMostFixedUnroll / columns.unroll, 1) : 1);
    choices_.rows.threads = std::max<int64_t>(block / columns.threads, 1);
    choices_.split = choices_.blocks_per_row > 1 ? Split::Cluster : Split::Block;

    keep_registers();
    if (!choices_.blocks_per_sm && !choices_.is_persistent && problem_.traffic.kept_bytes() > 0)
      choices_.blocks_per_sm = target_.blocks_per_sm_with(fitted::kStreamingRegisters, choices_.threads());
    if (keeps_grid) {
      choices_.blocks_per_row = std::max<int64_t>(problem_.blocks_with_room(choices_, choices_.blocks_per_sm), 1);
      if (choices_.blocks_per_row > 1) choices_.split = Split::Grid;
    }
    return choices_;
  }

 private:
  bool has_vectors_along_columns() const { return work_.columns > 1 && work_.columns_are_inner; }
  Tiling& inner_tiling() { return has_vectors_along_columns() ? choices_.columns : choices_.rows; }

  /// A thread has as many registers as the heuristics meant it to, whatever the size of its block.
  void keep_registers() {
    if (threads_per_sm_)
      choices_.blocks_per_sm =
          target_.blocks_per_sm_with(target_.registers_per_sm / threads_per_sm_, choices_.threads());
  }

  void vectorize(const Fixed<int64_t>& asked) {
    int64_t& width = inner_tiling().vector_width;
    const int64_t own = width;
    const bool combines_neighbours = work_.least_vector_width > 1;
    width = power_of_two(asked, own, combines_neighbours ? own : Node::kVectorBytes / problem_.traffic.widest(),
                         work_.least_vector_width);
    if (width == 1) choices_.peels = false;
    const Symbol symbol = has_vectors_along_columns() ? Workload::kColumn : Workload::kRow;
    const int64_t extent = has_vectors_along_columns() ? work_.columns : work_.rows;
    NVF_REQUIRE(width <= own || (width <= extent && problem_.traffic.suits_vectors(symbol, extent, width)),
                "{}: vectors of {} elements would be misaligned or not contiguous in these tensors", asked.name, width);
  }

  void tile_rows(const PointwiseConstraints& fixed) {
    Tiling& columns = choices_.columns;
    Tiling& rows = choices_.rows;
    const bool has_rows = fixed.block_has_rows.value == true;
    if (!fixed.inner_threads.value) {
      const int64_t useful = ceil_pow2(ceil_div(work_.columns, columns.vector_width * columns.unroll));
      columns.threads = has_rows ? std::clamp(useful, to_fill_warps(fixed.outer_threads.value.value_or(kWarp)), kWarp)
                                 : std::min(std::max(useful, kWarp), columns.threads);
    }
    if (has_rows) {
      const int64_t room = problem_.most_threads / columns.threads;
      NVF_REQUIRE(room > 1, "{}: {} of {} leaves no threads for other rows", fixed.block_has_rows.name,
                  fixed.inner_threads.name, columns.threads);
      const int64_t own =
          round_up(std::max<int64_t>(fitted::kSmallBlock / columns.threads, 2), to_fill_warps(columns.threads));
      rows.threads = within(fixed.outer_threads, std::min(own, room), room);
    }
    rows.unroll = within(fixed.outer_unroll, 1, fitted::kMostFixedUnroll / columns.unroll);
    // A thread finds the shift of one row.
    if (rows.unroll > 1) choices_.peels = false;
    choices_.blocks_per_row = 1;
    choices_.blocks_per_row = choices_.column_iterations(work_.columns);

    choices_.folds_grid_y = fixed.folds_grid_y.value == true;
    if (fixed.has_rows_in_x.value == true) {
      choices_.grid_order = GridOrder::RowsInX;
    } else if (fixed.row_axes.value || choices_.folds_grid_y) {
      choices_.grid_order = GridOrder::ColumnsInX;
    }
    choices_.folds_grid_y |= grid_of(work_, choices_)[1] > kMostGridY;
  }

  /// Makes one tile of each block's share of a row, by whichever means are not fixed.
  void cover_row(const ReductionConstraints& fixed, int64_t most_threads) {
    Tiling& columns = choices_.columns;
    const int64_t unroll = fixed.unroll.value.value_or(fitted::kComfortableUnroll);
    columns.unroll = 1;
    const auto needed = [&] { return choices_.column_iterations(work_.columns); };
    while (needed() > unroll && !fixed.threads_per_row.value && 2 * columns.threads <= most_threads)
      columns.threads *= 2;
    while (needed() > unroll && fixed.is_persistent.value && !fixed.cluster_size.value &&
           2 * choices_.blocks_per_row <= target_.cluster_size)
      choices_.blocks_per_row *= 2;
    const int64_t most_unroll = fixed.unroll.value.value_or(fitted::kMostFixedUnroll);
    NVF_REQUIRE(needed() <= most_unroll,
                "{0}: a row has {1} elements, but {2} {3} x {4} {5} x {6} {7} x a vector width of {8} hold fewer; "
                "raise one of those, or set {0} to false",
                fixed.is_persistent.name, work_.columns, fixed.cluster_size.name, choices_.blocks_per_row,
                fixed.threads_per_row.name, columns.threads, fixed.unroll.name, most_unroll, columns.vector_width);
    columns.unroll = fixed.unroll.value.value_or(needed());
  }

  Choices choices_;
  const Problem& problem_;
  const Workload& work_;
  const Target& target_;
  /// The heuristics meant an SM to hold this many; 0 if they left that to the compiler.
  int64_t threads_per_sm_;
};

}  // namespace

Choices constrained(Choices choices, const Problem& problem) {
  const auto& fixed = problem.constraints.fixed;
  if (const auto* pointwise = std::get_if<PointwiseConstraints>(&fixed))
    return Constrainer(choices, problem)(*pointwise);
  if (const auto* reduction = std::get_if<ReductionConstraints>(&fixed))
    return Constrainer(choices, problem)(*reduction);
  return choices;
}

}  // namespace nvfuser
