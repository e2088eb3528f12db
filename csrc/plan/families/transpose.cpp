#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {

Choices propose_transpose(const Problem& problem) {
  // A thread that has work for each row, such as a channel's scale, takes many columns of a single row.
  const auto is_per_row = [](const Variation& each) { return each.by_row && !each.by_column; };
  const bool has_row_work = problem.work.columns > 2 * kWarp &&
                            std::ranges::count_if(problem.work.variations, is_per_row) >= fitted::kManyRepeated;
  const bool is_small = !has_row_work && problem.work.columns > kWarp && !problem.constraints.unroll &&
                        problem.work.rows * problem.work.columns < fitted::kSmallTranspose * problem.target.sm_count;
  const int64_t threads = problem.block(
      problem.work.columns > kWarp && !has_row_work && !is_small ? fitted::kLargeBlock : fitted::kMediumBlock);
  const int64_t widest = problem.traffic.widest();
  const int64_t edge =
      std::min(std::max(kCacheLineBytes / widest, widest > 4 ? kWarp : 2 * kWarp), std::max(threads / 2, kWarp));
  const bool is_tiny = problem.traffic.transposed_width() > 1 &&
                       2 * problem.work.rows * problem.work.columns < fitted::kSmallTranspose * problem.target.sm_count;
  const int64_t rows = has_row_work || (is_small && !is_tiny) ? kWarp : std::min(edge, threads);
  // Elements that are read singly take a register each.
  const int64_t bytes =
      problem.traffic.transposed_width() > 1 && !is_small ? fitted::kTransposedBytes : fitted::kTransposedBytes / 2;
  const int64_t columns = std::max(std::min({bytes / (edge * widest), threads / 2, ceil_pow2(problem.work.columns)}),
                                   ceil_div(threads * Node::kVectorBytes / widest, rows));
  // A thread finds the head of one row, so in a peeled tile it has no other.
  const bool may_peel = threads / rows * Node::kVectorBytes / widest <= columns && problem.work.columns >= 2 * columns;
  const std::optional<Index> peeled_for = may_peel ? problem.traffic.misaligned_rows() : std::nullopt;
  const int64_t width = problem.width_along_columns(peeled_for);
  const int64_t across = peeled_for || (has_row_work && threads / rows * width <= columns)
                             ? threads / rows
                             : std::min(columns / width, kWarp);
  Choices choices{.rows = {1, threads / across, rows * across / threads},
                  .columns = {width, across, columns / width / across},
                  .peels = peeled_for.has_value(),
                  .transposed_width = problem.traffic.transposed_width()};
  choices.blocks_per_row = choices.column_iterations(problem.work.columns);
  return choices;
}

}  // namespace nvfuser
