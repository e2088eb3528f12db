#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

int64_t most_unroll_across(const Problem& problem, int64_t width) {
  return problem.traffic.kept_bytes() > 0 ? problem.persistent_unroll(width) : fitted::kMostUnroll;
}

/// At least `line` threads lie side by side.
Choices tile_across(const Problem& problem, int64_t width, int64_t line) {
  const int64_t vectors = ceil_div(problem.work.rows, width);
  const int64_t unroll = std::min<int64_t>(problem.unroll_for(width, fitted::kBytesInFlight), problem.work.columns);
  // With few rows many blocks share each, and larger blocks leave fewer partial results.
  const bool can_be_large =
      fitted::kLargeBlock * problem.constraints.least_registers <= problem.target.registers_per_sm;
  const int64_t size = problem.block(vectors <= 2 * kWarp && can_be_large ? fitted::kLargeBlock : fitted::kMediumBlock);
  const int64_t to_fill_gpu = ceil_div(2 * fitted::kBusyThreads * problem.target.sm_count, vectors);
  const int64_t to_stay_persistent =
      problem.traffic.kept_bytes() > 0 ? ceil_div(problem.work.columns, problem.persistent_unroll(width)) : Traced(1);
  const int64_t wanted =
      std::max(std::min<int64_t>(to_fill_gpu, ceil_div(problem.work.columns, unroll)), to_stay_persistent);
  const int64_t threads = std::min(ceil_pow2(wanted), size / std::min(line, ceil_pow2(vectors)));
  return {.rows = {width, size / threads}, .columns = {1, threads, unroll}};
}

/// One tile is quicker than a loop or a barrier between blocks, so this tries a larger block, then a cluster, for it.
std::optional<Choices> persistent_across(const Problem& problem, int64_t width, int64_t line) {
  const int64_t needed = ceil_div(problem.work.columns, most_unroll_across(problem, width));
  if (Choices choices = tile_across(problem, width, line); needed <= choices.columns.threads) {
    choices.columns.unroll = ceil_div(problem.work.columns, choices.columns.threads);
    return choices;
  }
  const int64_t vectors = ceil_div(problem.work.rows, width);
  line = std::min(line, ceil_pow2(vectors));
  const int64_t large = std::min(fitted::kLargeBlock, problem.most_threads) / line;
  const int64_t blocks = ceil_pow2(ceil_div(needed, large));
  const bool leaves_gpu_idle = ceil_div(vectors, line) * blocks <= 2 * problem.target.sm_count;
  const bool saves_a_read = blocks == 1 && problem.traffic.kept_bytes() > 0;
  if (!(leaves_gpu_idle || saves_a_read) || blocks > (problem.work.scan ? 1 : problem.target.cluster_size))
    return std::nullopt;
  return Choices{.rows = {width, line},
                 .columns = {1, large, ceil_div(problem.work.columns, large * blocks)},
                 .split = blocks > 1 ? Split::Cluster : Split::Block,
                 .blocks_per_row = blocks};
}

}  // namespace

/// Neighbouring threads take neighbouring rows.
Choices propose_outer_reduction(const Problem& problem) {
  const int64_t width = problem.traffic.width_along(Workload::kRow, problem.work.rows);
  const bool keeps = problem.traffic.kept_bytes() > 0;
  // Each element of a vector has accumulators of its own, and those of an online softmax take six registers.
  const int64_t persistent_width = problem.work.has_online_reductions() ? std::min<int64_t>(width, 4) : width;
  const int64_t line = problem.threads_in_line(persistent_width);
  if (const auto choices = persistent_across(problem, persistent_width, line)) {
    // Half lines cost less than leaving most of the SMs idle.
    const int64_t blocks = ceil_div(problem.work.rows, choices->rows.tile()) * choices->blocks_per_row;
    Choices halved = *choices;
    halved.rows.threads /= 2;
    const bool is_sparse = keeps && choices->split == Split::Cluster && 2 * blocks <= problem.target.sm_count;
    return is_sparse && halved.rows.threads > 1 && halved.threads() >= kWarp ? halved : *choices;
  }
  // Half lines cost less than a second read of memory.
  if (const auto choices = keeps ? persistent_across(problem, persistent_width, line / 2) : std::nullopt)
    return *choices;
  const bool is_wide = problem.work.rows >= fitted::kWideOuterReduction * width;
  const int64_t lines = is_wide && !keeps && problem.work.writes_elements() ? 2 : 1;
  Choices tile = tile_across(problem, width, std::min(lines * problem.threads_in_line(width), kWarp));
  const bool has_medium_block = tile.threads() == fitted::kMediumBlock;
  const int64_t registers = keeps || problem.work.has_online_reductions()        ? fitted::kManyRegisters
                            : width == 1 && !has_medium_block                    ? fitted::kScalarRegisters
                            : has_medium_block && problem.work.writes_elements() ? fitted::kLightRegisters
                                                                                 : fitted::kStreamingRegisters;
  const Choices widest = problem.streamed(tile, registers);
  if (widest.split == Split::Grid && problem.work.least_vector_width == 1 &&
      widest.column_iterations(problem.work.columns) <= fitted::kFewStreamedTiles)
    tile.rows.vector_width = persistent_width;
  Choices choices = problem.streamed(tile, registers);
  // A second block on an SM leaves more partial results than a single tile repays.
  if (choices.split == Split::Grid && !keeps && choices.column_iterations(problem.work.columns) == 1)
    choices.blocks_per_row =
        std::clamp(problem.blocks_with_room(choices, 1), (choices.blocks_per_row + 1) / 2, choices.blocks_per_row);
  return choices;
}

}  // namespace nvfuser
