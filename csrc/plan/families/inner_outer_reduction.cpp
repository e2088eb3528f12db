#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// Such rows are read singly, which takes a register for each element.
bool is_odd(int64_t columns) { return columns % 4 != 0; }

/// How the blocks of a kernel that keeps partial sums cover a row.
struct RowCover {
  int64_t block;
  int64_t threads;
  int64_t blocks;
  int64_t blocks_per_sm;
};

RowCover cover_of(int64_t columns, int64_t sums, const Target& target, const Constraints& constraints,
                  int64_t most_threads) {
  // Narrow rows do best with few columns for each thread, unless rounding up to a power of two idles over a quarter.
  // Where memory is quicker, the instructions for their exchanges are the limit instead.
  const int64_t covered = ceil_pow2(std::max(columns, fitted::kFewOwnColumns));
  const bool is_narrow = target.bytes_per_second < fitted::kQuickMemory * target.sm_count &&
                         covered <= fitted::kFewOwnColumns * fitted::kMediumBlock && 4 * columns >= 3 * covered;
  const bool has_pressure = constraints.has_register_pressure;
  const bool is_wide = sums <= 2 && columns > (sums == 1 ? fitted::kMostOwnColumns : fitted::kMostOwnColumnsOfWideRow) *
                                                  fitted::kMediumBlock;
  const int64_t own = is_narrow || has_pressure || columns <= fitted::kMediumBlock || is_odd(columns)
                          ? fitted::kFewOwnColumns
                      : is_wide ? fitted::kMostOwnColumnsOfWideRow
                                : fitted::kMostOwnColumns;
  const int64_t most = constraints.unroll ? 8 * constraints.unroll : own;
  // A large block is quicker than a cluster of two.
  const bool fills_large_block =
      (sums == 1 || (!has_pressure && own != fitted::kMostOwnColumns)) && columns <= most * fitted::kLargeBlock;
  const bool needs_large_block =
      columns > most * fitted::kMediumBlock && (target.cluster_size == 1 || fills_large_block);
  const bool suits_large_block = is_narrow && columns > fitted::kWidePartialSums && !has_pressure;
  const int64_t block =
      std::min(needs_large_block || suits_large_block ? fitted::kLargeBlock : fitted::kMediumBlock, most_threads);
  // A row's threads should cover a whole line of the cache.
  const int64_t line =
      std::max(std::min<int64_t>(ceil_pow2(ceil_div(columns, 8)), 8),
               is_odd(columns) ? std::min(floor_pow2(ceil_div(columns, fitted::kLeastOddColumns)), kWarp) : 1);
  const int64_t threads = std::min(std::max(ceil_pow2(ceil_div(columns, most)), line), block);
  const int64_t blocks = ceil_div(columns, threads * most);
  // Single elements need more threads on an SM, to keep as much in flight.
  const bool is_light = !has_pressure && (is_odd(columns) ? columns <= threads * blocks * fitted::kFewOddColumns
                                                          : !is_narrow && fitted::kMediumBlock < columns &&
                                                                columns <= threads * blocks * fitted::kFewOwnColumns &&
                                                                block < fitted::kLargeBlock);
  const int64_t registers = !is_light                     ? fitted::kManyRegisters
                            : block < fitted::kLargeBlock ? fitted::kLightRegisters
                                                          : fitted::kStreamingRegisters;
  return {block, threads, blocks, target.blocks_per_sm_with(registers, block)};
}

}  // namespace

/// Blocks loop over the rows, and each thread keeps to the same columns.
Choices propose_inner_outer_reduction(const Problem& problem) {
  const int64_t columns = problem.work.columns;
  const int64_t width = problem.traffic.width_along(Workload::kColumn, columns);
  const int64_t sums = std::ranges::count(problem.work.flow.values, FlowKind::Partial, &Flow::kind);
  const RowCover cover = cover_of(columns, sums, problem.target, problem.constraints, problem.most_threads);
  const int64_t blocks = std::min(cover.blocks, problem.target.cluster_size);
  return {.rows = {1, cover.block / cover.threads},
          .columns = {width, cover.threads, ceil_div(columns, width * cover.threads * blocks)},
          .split = blocks > 1 ? Split::Cluster : Split::Block,
          .blocks_per_row = blocks,
          .blocks_per_sm = cover.blocks_per_sm};
}

int64_t row_blocks_for(int64_t rows, int64_t columns, int64_t sums, const Target& target,
                       const Constraints& constraints) {
  const RowCover cover = cover_of(columns, sums, target, constraints, target.threads_per_block);
  int64_t blocks = cover.blocks_per_sm * target.sm_count / cover.blocks;
  // A cluster stays within one group of SMs, so some SMs go unused, and one block too many is a second wave.
  if (cover.blocks > 2) blocks -= blocks / 7;
  const int64_t least = is_odd(columns) ? fitted::kLeastOddRowsPerBlock : fitted::kLeastRowsPerBlock;
  return cover.blocks <= target.cluster_size && blocks > 1 && rows >= least * blocks ? blocks : 0;
}

}  // namespace nvfuser
