#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {

Choices propose_pointwise(const Problem& problem) {
  // Atomics take one element each, so those of a warp are neighbours only if threads take no vectors.
  const bool has_atomics =
      std::ranges::any_of(problem.work.flow.writes, [](const Write& write) { return write.combiner != nullptr; });
  const int64_t width = has_atomics ? 1 : problem.traffic.width_along(Workload::kRow, problem.work.rows);
  // An operand that is loaded singly takes a register and an address for each element.
  const int64_t unroll =
      problem.unroll_for(width, fitted::kBytesInFlight / (problem.traffic.wraps_within(width) ? 4 : 2));
  return {.rows = {width, problem.small_block(width * unroll), unroll}};
}

/// Pointwise work in long rows, each cut among several blocks.
Choices propose_pointwise_rows(const Problem& problem) {
  const std::optional<Index> peeled_for = problem.traffic.misaligned_rows();
  const int64_t width = problem.width_along_columns(peeled_for);
  const int64_t unroll = std::min<int64_t>(problem.unroll_for(width, fitted::kBytesInFlight / 2),
                                           ceil_div(problem.work.columns, width * fitted::kSmallBlock));
  Choices choices{.columns = {width, problem.block(fitted::kSmallBlock), unroll}, .peels = peeled_for.has_value()};
  choices.blocks_per_row = choices.column_iterations(problem.work.columns);
  return choices;
}

/// Pointwise work in which each thread keeps to its rows, whose own values it works out once.
Choices propose_pointwise_columns(const Problem& problem) {
  const int64_t width = problem.traffic.width_along(Workload::kRow, problem.work.rows);
  const int64_t vectors = ceil_div(problem.work.rows, width);
  int64_t line = 2 * problem.threads_in_line(width);
  while (2 * line > problem.threads_in_line(width) && 16 * (round_up(vectors, line) - vectors) > vectors) line /= 2;
  const int64_t threads = std::max<int64_t>(problem.block(fitted::kMediumBlock) / line, 1);
  Choices choices{.rows = {width, line},
                  .columns = {1, threads, problem.unroll_for(width, fitted::kBytesInFlight)},
                  .grid_order = GridOrder::RowsInX};
  choices.blocks_per_row = choices.column_iterations(problem.work.columns);
  choices.columns.unroll = ceil_div(problem.work.columns, choices.blocks_per_row * threads);
  choices.folds_grid_y = choices.blocks_per_row > kMostGridY;
  return choices;
}

}  // namespace nvfuser
