#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

int64_t most_unroll_across(const Problem& problem, int64_t width) {
  if (problem.traffic.kept_bytes() > 0) return problem.persistent_unroll(width);
  // More vectors of several operands would leave registers for only one block on an SM.
  return width * problem.traffic.read_bytes() > Node::kVectorBytes ? fitted::kMostSummedUnroll : fitted::kMostUnroll;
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
      problem.traffic.kept_bytes() > 0
          ? ceil_div(problem.work.columns,
                     std::min(problem.persistent_unroll(width), width == 1 ? fitted::kMostUnroll : INT64_MAX))
          : Traced(1);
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
  const bool saves_a_read = blocks <= (width == 1 ? 2 : 1) && problem.traffic.kept_bytes() > 0;
  if (!(leaves_gpu_idle || saves_a_read) || blocks > (problem.work.scan ? 1 : problem.target.cluster_size))
    return std::nullopt;
  return Choices{.rows = {width, line},
                 .columns = {1, large, ceil_div(problem.work.columns, large * blocks)},
                 .split = blocks > 1 ? Split::Cluster : Split::Block,
                 .blocks_per_row = blocks};
}

/// Makes twice the blocks or twice the threads of a normalisation that has too few.
Choices spread_out(const Problem& problem, Choices choices) {
  const int64_t sms = problem.target.sm_count;
  const int64_t blocks = ceil_div(problem.work.rows, choices.rows.tile()) * choices.blocks_per_row;
  if (choices.split == Split::Cluster) {
    // Half lines cost less than leaving many of the SMs idle.
    if (3 * blocks <= 2 * sms && choices.rows.threads > 2 && choices.threads() >= 2 * kWarp) choices.rows.threads /= 2;
    return choices;
  }
  const bool is_heavy = choices.columns.unroll >= fitted::kMostLoneUnroll &&
                        (blocks < fitted::kFewOuterBlocks * sms || choices.rows.threads >= kWarp);
  if ((blocks < sms || is_heavy) && choices.rows.vector_width == kWholeVectors &&
      problem.work.least_vector_width == 1 && !problem.constraints.unroll)
    choices.rows.vector_width /= 2;
  return choices;
}

/// Keeps the rows in registers if it can. `narrowed` is the width that their accumulators allow.
std::optional<Choices> in_registers(const Problem& problem, int64_t width, int64_t narrowed) {
  const int64_t line = problem.threads_in_line(narrowed);
  std::optional<Choices> choices = persistent_across(problem, narrowed, line);
  if (problem.traffic.kept_bytes() == 0) return choices;
  // Half lines cost less than a second read of memory. For narrowed vectors, they also beat a larger cluster.
  if (!choices || (narrowed < width && choices->split == Split::Cluster)) {
    if (const std::optional<Choices> halved = persistent_across(problem, narrowed, line / 2)) choices = halved;
  }
  return choices ? std::optional(spread_out(problem, *choices)) : std::nullopt;
}

/// How many threads of a streamed tile lie side by side.
int64_t streamed_line(const Problem& problem, int64_t width) {
  const Workload& work = problem.work;
  const int64_t line = problem.threads_in_line(width);
  // Each piece of a cat is a stream of its own, and a warp should take long stretches of few.
  const auto has_narrow_pieces = [&](const auto& entry) { return 4 * entry.second.pieces[0].end <= line * width; };
  if (std::ranges::any_of(work.tables, has_narrow_pieces)) return std::max<int64_t>(line / 2, 1);
  const bool is_large = work.rows * work.columns >= fitted::kLeastSplitSectors * problem.target.sm_count;
  const bool has_several_tiles = is_large && work.rows > line * width;
  // Where rows start within a sector, neighbouring tiles each write a part of it, so there should be few of them.
  const bool splits_sectors =
      has_several_tiles && work.rows * problem.traffic.widest() % kSectorBytes == Node::kVectorBytes;
  // The blocks of a second tile that is half empty would finish early.
  const bool is_wide =
      problem.traffic.kept_bytes() > 0
          ? has_several_tiles && work.rows < 2 * line * width
          : work.writes_elements() && (splits_sectors || work.rows >= fitted::kWideOuterReduction * width);
  return std::min((is_wide ? 2 : 1) * line, kWarp);
}

/// Fits the tiles of a row to the blocks of the grid that share it.
Choices balanced(const Problem& problem, Choices choices) {
  const Traced columns = problem.work.columns;
  if (problem.constraints.unroll) return choices;
  if (problem.traffic.kept_bytes() > 0) {
    // Pipeline stages keep as much in flight with smaller tiles.
    const auto covered = [&] {
      return choices.column_iterations(columns) * choices.blocks_per_row * choices.columns.tile();
    };
    const int64_t least = ceil_div(Node::kVectorBytes, choices.rows.vector_width * problem.traffic.widest());
    while (choices.columns.unroll > least && problem.work.tables.empty() &&
           100 * covered() > (100 + fitted::kMostIdlePercent) * columns)
      choices.columns.unroll /= 2;
  } else if (choices.column_iterations(columns) == 1 && choices.blocks_per_row > problem.blocks_with_room(choices, 1)) {
    // A second block on an SM leaves more partial results than a single tile repays.
    if (2 * choices.columns.unroll <= fitted::kMostUnroll) choices.columns.unroll *= 2;
    choices.blocks_per_row = std::max<int64_t>(ceil_div(choices.blocks_per_row, 2), 2);
  }
  return choices;
}

}  // namespace

/// Neighbouring threads take neighbouring rows.
Choices propose_outer_reduction(const Problem& problem) {
  const int64_t width = problem.traffic.width_along(Workload::kRow, problem.work.rows);
  const bool keeps = problem.traffic.kept_bytes() > 0;
  // Each element of a vector has accumulators of its own, and those of an online softmax take six registers.
  const int64_t persistent_width = problem.work.has_online_reductions() ? std::min<int64_t>(width, 4) : width;
  if (const std::optional<Choices> choices = in_registers(problem, width, persistent_width)) return *choices;
  Choices tile = tile_across(problem, width, streamed_line(problem, width));
  const bool has_medium_block = tile.threads() == fitted::kMediumBlock;
  const int64_t registers = keeps || problem.work.has_online_reductions()        ? fitted::kManyRegisters
                            : width == 1 && !has_medium_block                    ? fitted::kScalarRegisters
                            : has_medium_block && problem.work.writes_elements() ? fitted::kLightRegisters
                                                                                 : fitted::kStreamingRegisters;
  const Choices widest = problem.streamed(tile, registers);
  if (widest.split == Split::Grid && problem.work.least_vector_width == 1 &&
      widest.column_iterations(problem.work.columns) <= fitted::kFewStreamedTiles)
    tile.rows.vector_width = persistent_width;
  const Choices choices = problem.streamed(tile, registers);
  return choices.split == Split::Grid ? balanced(problem, choices) : choices;
}

}  // namespace nvfuser
