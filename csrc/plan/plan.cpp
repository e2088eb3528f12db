#include "plan/plan.h"

#include <algorithm>

#include "plan/staging.h"
#include "plan/traffic.h"
#include "support/require.h"

namespace nvfuser {
namespace {

constexpr int64_t kSmallBlock = 128;
constexpr int64_t kMediumBlock = 256;
constexpr int64_t kLargeBlock = 512;
/// What a thread should have in flight, and the most that it may keep between passes.
constexpr int64_t kBytesInFlight = 64;
constexpr int64_t kResidentBytes = 128;
constexpr int64_t kLightRegisters = 80;
constexpr int64_t kManyRegisters = 128;
constexpr int64_t kMostSteps = 8;
constexpr int64_t kLeastScalarThreads = 4;
constexpr int64_t kMostScalarSteps = 20;
/// Threads for each SM below which a kernel trades steps for more threads.
constexpr int64_t kBusyThreads = 512;
/// Neighbouring threads should cover at least a cache line.
constexpr int64_t kLineBytes = 128;
constexpr int64_t kTransposedBytes = 16 << 10;
/// Where a thread keeps totals for its columns: how many it takes, at best and at most.
constexpr int64_t kFewOwnColumns = 16;
constexpr int64_t kMostOwnColumns = 24;

int64_t block_threads(int64_t wanted, const Target& target, const PlanHints& hints) {
  return std::min(hints.block_threads ? hints.block_threads : wanted, target.threads_per_block);
}

/// How a kernel that keeps column totals covers a row.
struct RowCover {
  int64_t block;
  int64_t threads;
  int64_t parts;
  int64_t blocks_per_sm;
};

RowCover cover_of(int64_t columns, const Target& target, const PlanHints& hints) {
  const int64_t most = hints.steps ? 8 * hints.steps : hints.totals_are_crowded ? kFewOwnColumns : kMostOwnColumns;
  const int64_t block = block_threads(
      columns > most * kMediumBlock && target.cluster_size == 1 ? kLargeBlock : kMediumBlock, target, hints);
  const int64_t threads = std::min(ceil_pow2(ceil_div(columns, most)), block);
  const int64_t parts = ceil_div(columns, threads * most);
  const bool is_light = columns <= threads * parts * kFewOwnColumns && !hints.totals_are_crowded;
  const int64_t registers = is_light ? kLightRegisters : kManyRegisters;
  return {block, threads, parts, blocks_with(registers, block, target)};
}

/// Whether blocks that take turns to load and to compute ask for too little to keep memory busy. Asking for more than
/// that takes is slower, by up to a tenth.
bool leaves_memory_idle(const Graph& graph, const Workload& work, const Plan& plan, const Target& target) {
  constexpr int64_t kNanosecondsInFlight = 1800;
  const int64_t bytes_in_turn = work.row_blocks * plan.rows.tile() * work.columns * Traffic(graph, work).read_bytes();
  return bytes_in_turn < target.bytes_per_second / 1'000'000'000 * kNanosecondsInFlight;
}

class Planner {
 public:
  Planner(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints)
      : work_(work), target_(target), hints_(hints), traffic_(graph, work) {}

  Plan plan() const {
    Plan plan = work_.columns == 1          ? pointwise()
                : !work_.transposed.empty() ? transposing()
                : work_.is_pointwise        ? (work_.columns_are_inner ? ragged() : down_columns())
                : work_.row_blocks          ? with_column_totals()
                : work_.columns_are_inner   ? along_rows()
                                            : across_rows();
    if (hints_.registers) plan.blocks_per_sm = blocks_with(hints_.registers, plan.threads(), target_);
    return plan;
  }

 private:
  int64_t block(int64_t wanted) const { return block_threads(wanted, target_, hints_); }

  /// Enough to keep `bytes` in flight, unless that leaves the GPU short of threads. All or nothing makes fewer kernels.
  int64_t steps_for(int64_t lanes, int64_t bytes, bool is_all_or_nothing = false) const {
    if (hints_.steps) return hints_.steps;
    const int64_t for_memory = bytes / (lanes * traffic_.read_bytes());
    int64_t for_threads = work_.rows * work_.columns / (lanes * kBusyThreads * target_.sm_count);
    if (is_all_or_nothing) for_threads = for_threads < kMostSteps / 2 ? 1 : kMostSteps;
    // Unrolled code is what takes the time to compile.
    const int64_t for_code = 4096 / (lanes * std::max(work_.flow.size(), 1));
    return floor_pow2(std::clamp<int64_t>(std::min({for_memory, for_threads, for_code}), 1, kMostSteps));
  }

  int64_t resident_steps(int64_t lanes) const {
    return std::clamp<int64_t>(kResidentBytes / (lanes * traffic_.kept_bytes()), 1, 2 * kMostSteps);
  }

  /// Blocks start at a limited rate, so each must move enough for that to keep up with memory.
  int64_t small_block(int64_t elements_per_thread) const {
    constexpr int64_t kLeastBlockBytes = 6 << 10;
    return block(kSmallBlock * elements_per_thread * traffic_.distinct_bytes() < kLeastBlockBytes ? kMediumBlock
                                                                                                  : kSmallBlock);
  }

  int64_t threads_in_line(int64_t lanes) const { return std::min(kWarp, kLineBytes / (lanes * traffic_.widest())); }

  Plan pointwise() const {
    const int64_t lanes = traffic_.width_along(Workload::kRow, work_.rows);
    const int64_t steps = steps_for(lanes, kBytesInFlight / 2);
    return {.rows = {lanes, small_block(lanes * steps), steps}};
  }

  /// Pointwise work in long rows, each cut among several blocks.
  Plan ragged() const {
    const std::optional<Index> peeled_for = traffic_.misaligned_rows();
    const int64_t lanes = width_along_columns(peeled_for);
    const int64_t steps = std::min(steps_for(lanes, kBytesInFlight / 2), ceil_div(work_.columns, lanes * kSmallBlock));
    Plan plan{.columns = {lanes, block(kSmallBlock), steps}, .peeled_for = peeled_for};
    plan.blocks_per_row = plan.column_iterations(work_);
    return plan;
  }

  /// Pointwise work in which each thread keeps to its rows, whose own values it works out once.
  Plan down_columns() const {
    const int64_t lanes = traffic_.width_along(Workload::kRow, work_.rows);
    const int64_t vectors = ceil_div(work_.rows, lanes);
    int64_t line = 2 * threads_in_line(lanes);
    while (2 * line > threads_in_line(lanes) && 16 * (round_up(vectors, line) - vectors) > vectors) line /= 2;
    const int64_t threads = std::max<int64_t>(block(kMediumBlock) / line, 1);
    Plan plan{.rows = {lanes, line},
              .columns = {1, threads, steps_for(lanes, kBytesInFlight)},
              .grid_order = GridOrder::RowsInX};
    plan.blocks_per_row = plan.column_iterations(work_);
    plan.columns.unroll = ceil_div(work_.columns, plan.blocks_per_row * threads);
    plan.folds_grid_y = plan.blocks_per_row > kMostGridY;
    return plan;
  }

  /// Narrow vectors cannot afford to find their run of memory by a division each.
  int64_t idle_threads(int64_t lanes, int64_t threads) const {
    const std::optional<int64_t> run = traffic_.run_in_row();
    if (!run || *run % lanes != 0 || lanes * traffic_.widest() >= Node::kVectorBytes) return 0;
    const int64_t idle = threads % (*run / lanes);
    return 8 * idle <= threads ? idle : 0;
  }

  int64_t width_along_columns(const std::optional<Index>& peeled_for) const {
    return peeled_for ? Node::kVectorBytes / traffic_.widest() : traffic_.width_along(Workload::kColumn, work_.columns);
  }

  Plan transposing() const {
    const int64_t threads = block(work_.columns > kWarp ? kLargeBlock : kMediumBlock);
    const int64_t widest = traffic_.widest();
    const int64_t edge =
        std::min(std::max(kLineBytes / widest, widest > 4 ? kWarp : 2 * kWarp), std::max(threads / 2, kWarp));
    const int64_t rows = std::min(edge, threads);
    // Elements that are read singly take a register each.
    const int64_t bytes = traffic_.transposed_width() > 1 ? kTransposedBytes : kTransposedBytes / 2;
    const int64_t columns = std::max(std::min({bytes / (edge * widest), threads / 2, ceil_pow2(work_.columns)}),
                                     ceil_div(threads * Node::kVectorBytes / widest, rows));
    // A thread finds the head of one row, so in a peeled tile it has no other.
    const bool may_peel = threads / rows * Node::kVectorBytes / widest <= columns && work_.columns >= 2 * columns;
    const std::optional<Index> peeled_for = may_peel ? traffic_.misaligned_rows() : std::nullopt;
    const int64_t lanes = width_along_columns(peeled_for);
    const int64_t across = peeled_for ? threads / rows : std::min(columns / lanes, kWarp);
    Plan plan{.rows = {1, threads / across, rows * across / threads},
              .columns = {lanes, across, columns / lanes / across},
              .peeled_for = peeled_for,
              .transposed_width = traffic_.transposed_width()};
    plan.blocks_per_row = plan.column_iterations(work_);
    return plan;
  }

  /// Blocks go round the rows, and each thread keeps to the same columns.
  Plan with_column_totals() const {
    const int64_t lanes = traffic_.width_along(Workload::kColumn, work_.columns);
    RowCover cover = cover_of(work_.columns, target_, hints_);
    cover.parts = std::min(cover.parts, target_.cluster_size);
    return {.rows = {1, cover.block / cover.threads},
            .columns = {lanes, cover.threads, ceil_div(work_.columns, lanes * cover.threads * cover.parts)},
            .split = cover.parts > 1 ? Split::Cluster : Split::Block,
            .blocks_per_row = cover.parts,
            .blocks_per_sm = cover.blocks_per_sm};
  }

  /// Neighbouring threads share a row.
  Plan along_rows() const {
    const std::optional<Index> peeled_for = work_.scan ? std::nullopt : traffic_.misaligned_rows();
    const int64_t lanes = width_along_columns(peeled_for);
    const int64_t vectors = peeled_for ? work_.columns / lanes : ceil_div(work_.columns, lanes);
    const int64_t steps = steps_for(lanes, kBytesInFlight, lanes * traffic_.widest() < Node::kVectorBytes);
    const int64_t threads = threads_along(lanes, vectors, steps, peeled_for.has_value());
    const auto one_tile = [&](int64_t row_threads, int64_t parts, int64_t blocks_per_sm = 0) {
      const int64_t idle = work_.scan || vectors <= 2 * row_threads * parts ? 0 : idle_threads(lanes, row_threads);
      int64_t column_steps = ceil_div(vectors, (row_threads - idle) * parts);
      if (lanes == 1 && column_steps < kMostSteps) column_steps = ceil_pow2(column_steps);  // fewer kernels
      const int64_t row_steps = peeled_for || work_.scan ? 1 : std::max<int64_t>(steps / 2 / column_steps, 1);
      return Plan{
          .rows = {1, std::max<int64_t>(small_block(lanes * column_steps * row_steps) / row_threads, 1), row_steps},
          .columns = {lanes, row_threads, column_steps, idle},
          .peeled_for = peeled_for,
          .split = parts > 1 ? Split::Cluster : Split::Block,
          .blocks_per_row = parts,
          .blocks_per_sm = blocks_per_sm};
    };
    if (threads <= std::min(steps == 1 ? kLargeBlock : kMediumBlock, target_.threads_per_block))
      return one_tile(threads, 1);
    const Plan looping{.columns = {lanes, block(kMediumBlock), steps}, .peeled_for = peeled_for};
    if (traffic_.kept_bytes() == 0) return streamed(looping, kStreamingRegisters);
    const std::optional<Plan> parked = in_shared_memory(looping);
    if (const auto holders = holders_of_row(lanes, vectors, threads, parked && parked->blocks_per_sm > 1))
      return one_tile(holders->threads, holders->parts, holders->blocks_per_sm);
    return parked ? *parked : streamed(looping, kStreamingRegisters);
  }

  /// How many threads a row should have, if a block could be of any size.
  int64_t threads_along(int64_t lanes, int64_t vectors, int64_t steps, bool is_peeled) const {
    const bool has_spare_threads = work_.rows * vectors < kMostSteps / 2 * kBusyThreads * target_.sm_count;
    // Scattered loads find their lines in the cache, where scattered stores would each go to L2.
    if (lanes == 1 && !has_spare_threads && !work_.writes_elements() && vectors <= 4 * kMostScalarSteps)
      return ceil_pow2(ceil_div(vectors, kMostScalarSteps));
    // A few vectors over a power of two are worth one more step, not twice the threads.
    const int64_t most_of_them = steps > 1 && vectors > kMediumBlock ? vectors - vectors / 8 : vectors;
    // Elements one at a time are bound by instructions, so there fewer shuffles matter more than whole cache lines.
    int64_t least = lanes == 1 ? kLeastScalarThreads : threads_in_line(lanes);
    // With this many, one step takes both ends of a peeled row.
    if (is_peeled && vectors > 2 * lanes) least = std::max(least, 2 * lanes);
    const int64_t threads = ceil_pow2(std::max(ceil_div(most_of_them, steps), std::min(vectors, least)));
    // Where the GPU has threads to spare, leaving some idle lets short rows share kernels.
    return has_spare_threads && steps == 1 && (threads == 2 || threads == 8) ? 2 * threads : threads;
  }

  struct Holders {
    int64_t threads;
    int64_t parts;
    int64_t blocks_per_sm = 0;
  };

  /// The blocks whose registers should hold a long row between passes, if any.
  std::optional<Holders> holders_of_row(int64_t lanes, int64_t vectors, int64_t wanted, bool parks_well) const {
    const int64_t medium = std::min(kMediumBlock, target_.threads_per_block);
    const int64_t large = std::min(kLargeBlock, target_.threads_per_block);
    const int64_t needed = ceil_div(vectors, resident_steps(lanes));
    const int64_t to_fill_gpu = std::min(floor_pow2(target_.sm_count / work_.rows), wanted / large);
    const auto has_registers = [&](int64_t threads) { return threads * hints_.registers <= target_.registers_per_sm; };
    const bool rows_are_few = to_fill_gpu > 2;
    if (rows_are_few && 2 * to_fill_gpu <= target_.cluster_size && needed <= 2 * to_fill_gpu * medium)
      return Holders{medium, 2 * to_fill_gpu};
    // Single elements are too little work to repay a cluster's exchange.
    const int64_t alone = lanes == 1 && has_registers(target_.threads_per_block) ? target_.threads_per_block : large;
    if (!rows_are_few && needed <= alone) return Holders{std::max(ceil_pow2(needed), medium), 1};
    // Twice the elements cost less than larger blocks or a trip through shared memory, unless they spill.
    const int64_t in_cluster = medium * target_.cluster_size;
    const bool may_crowd = !rows_are_few && target_.cluster_size > 1 && lanes > 1 && !hints_.registers;
    if (may_crowd && in_cluster < needed && needed <= 2 * in_cluster)
      return Holders{medium, target_.cluster_size, blocks_with(kLightRegisters, medium, target_)};
    for (int64_t size = rows_are_few ? large : medium; size <= target_.threads_per_block; size *= 2) {
      // An SM holds too few large blocks to hide their wait for each other.
      if (size > medium && !rows_are_few && parks_well) break;
      const int64_t parts = std::max(ceil_pow2(ceil_div(needed, size)), std::min(to_fill_gpu, target_.cluster_size));
      if (parts <= target_.cluster_size && has_registers(size)) return Holders{size, parts};
    }
    return std::nullopt;
  }

  /// Neighbouring threads take neighbouring rows.
  Plan across_rows() const {
    const int64_t lanes = traffic_.width_along(Workload::kRow, work_.rows);
    const bool keeps = traffic_.kept_bytes() > 0;
    // Each lane has totals of its own, and an online pair's take six registers.
    const int64_t resident_lanes = work_.has_online_reductions() ? std::min<int64_t>(lanes, 4) : lanes;
    const int64_t line = threads_in_line(resident_lanes);
    if (const auto plan = resident_across(resident_lanes, line)) return *plan;
    // Half lines cost less than a second trip to memory.
    if (const auto plan = keeps ? resident_across(resident_lanes, line / 2) : std::nullopt) return *plan;
    return streamed(tile_across(lanes, threads_in_line(lanes)),
                    keeps || work_.has_online_reductions() ? kManyRegisters : kStreamingRegisters);
  }

  int64_t most_steps_across(int64_t lanes) const {
    return traffic_.kept_bytes() > 0 ? resident_steps(lanes) : kMostSteps;
  }

  /// At least `line` threads lie side by side.
  Plan tile_across(int64_t lanes, int64_t line) const {
    const int64_t vectors = ceil_div(work_.rows, lanes);
    const int64_t steps = std::min(steps_for(lanes, kBytesInFlight), work_.columns);
    // With few rows many blocks share each, and larger blocks leave fewer partial totals.
    const bool can_be_large = kLargeBlock * hints_.registers <= target_.registers_per_sm;
    const int64_t size = block(vectors <= 2 * kWarp && can_be_large ? kLargeBlock : kMediumBlock);
    const int64_t to_fill_gpu = ceil_div(2 * kBusyThreads * target_.sm_count, vectors);
    const int64_t to_stay_resident = traffic_.kept_bytes() > 0 ? ceil_div(work_.columns, resident_steps(lanes)) : 1;
    const int64_t wanted = std::max(std::min(to_fill_gpu, ceil_div(work_.columns, steps)), to_stay_resident);
    const int64_t threads = std::min(ceil_pow2(wanted), size / std::min(line, ceil_pow2(vectors)));
    return {.rows = {lanes, size / threads}, .columns = {1, threads, steps}};
  }

  /// One tile is quicker than a loop or a barrier between blocks, so this tries a larger block, then a cluster, for it.
  std::optional<Plan> resident_across(int64_t lanes, int64_t line) const {
    const int64_t needed = ceil_div(work_.columns, most_steps_across(lanes));
    if (Plan plan = tile_across(lanes, line); needed <= plan.columns.threads) {
      plan.columns.unroll = ceil_div(work_.columns, plan.columns.threads);
      return plan;
    }
    const int64_t vectors = ceil_div(work_.rows, lanes);
    line = std::min(line, ceil_pow2(vectors));
    const int64_t large = std::min(kLargeBlock, target_.threads_per_block) / line;
    const int64_t parts = ceil_pow2(ceil_div(needed, large));
    const bool leaves_gpu_idle = ceil_div(vectors, line) * parts <= 2 * target_.sm_count;
    if (!leaves_gpu_idle || parts > (work_.scan ? 1 : target_.cluster_size)) return std::nullopt;
    return Plan{.rows = {lanes, line},
                .columns = {1, large, ceil_div(work_.columns, large * parts)},
                .split = parts > 1 ? Split::Cluster : Split::Block,
                .blocks_per_row = parts};
  }

  /// Loops over the tiles of a row, with blocks few enough, or in clusters large enough, to park most of them.
  std::optional<Plan> in_shared_memory(Plan plan) const {
    constexpr int64_t kForExchanges = 512;
    if (!target_.has_async_copies() || work_.scan || plan.columns.vector_width == 1) return std::nullopt;
    const auto fits = [&] {
      return plan.column_iterations(work_) * plan.columns.tile() * traffic_.kept_bytes() + kForExchanges <=
             shared_bytes_for_each(plan.blocks_per_sm, target_);
    };
    plan.is_persistent = false;
    plan.blocks_per_sm = 3;
    while (!fits() && 2 * plan.blocks_per_row <= target_.cluster_size) plan.blocks_per_row *= 2;
    if (!fits()) plan.blocks_per_sm = 2;
    if (!fits()) {
      plan.blocks_per_sm = 1;
      plan.columns.threads = block(kLargeBlock);
    }
    plan.split = plan.blocks_per_row > 1 ? Split::Cluster : Split::Block;
    return work_.rows * plan.blocks_per_row >= target_.sm_count ? std::optional(plan) : std::nullopt;
  }

  /// Loops over the tiles of a row, and shares the row among blocks if there are too few rows to fill the GPU.
  Plan streamed(Plan plan, int64_t registers) const {
    plan.is_persistent = false;
    const int64_t blocks_per_sm = blocks_with(std::max(hints_.registers, registers), plan.threads(), target_);
    if (traffic_.kept_bytes() > 0) plan.blocks_per_sm = blocks_per_sm;
    const int64_t parts = parts_with_room(work_, plan, blocks_per_sm, target_);
    if (parts < 2 || work_.scan) return plan;
    plan.blocks_per_sm = blocks_per_sm;
    // Larger clusters cannot fill the GPU evenly.
    plan.split = target_.cluster_size > 1 && parts < 4 ? Split::Cluster : Split::Grid;
    plan.blocks_per_row = plan.split == Split::Cluster ? floor_pow2(parts) : parts;
    return plan;
  }

  const Workload& work_;
  const Target& target_;
  const PlanHints& hints_;
  Traffic traffic_;
};

}  // namespace

Plan make_plan(const Graph& graph, const Workload& work, const Target& target, const PlanHints& hints) {
  Plan plan = edited(Planner(graph, work, target, hints).plan(), hints.edits, graph, work, target);
  plan.uses_dependent_launch = target.has_dependent_launch();
  plan.prefetches = work.row_blocks && leaves_memory_idle(graph, work, plan, target);
  return plan;
}

bool Plan::has_expensive_passes(const Workload& work) const {
  return !is_persistent || blocks_per_row > 1 ||
         (columns.threads > kMediumBlock && columns.unroll > 1 && !work.writes_elements());
}

int64_t Plan::launches(const Workload& work) const {
  return split == Split::Grid ? 1 + std::ranges::max(work.variations, {}, &Variation::phase).phase : 1;
}

std::array<int64_t, 3> Plan::pointwise_grid(const Workload& work) const {
  const int64_t row_tiles = ceil_div(work.rows, rows.tile());
  if (grid_order == GridOrder::Flat) return {row_tiles * blocks_per_row, 1, 1};
  const auto [x, y] =
      grid_order == GridOrder::RowsInX ? std::pair(row_tiles, blocks_per_row) : std::pair(blocks_per_row, row_tiles);
  const int64_t z = folds_grid_y ? ceil_div(y, kMostGridY) : 1;
  return {x, ceil_div(y, z), z};
}

int64_t blocks_with(int64_t registers, int64_t threads, const Target& target) {
  constexpr int64_t kMostBlocks = 16;
  return std::clamp<int64_t>(std::min(target.registers_per_sm / registers, target.threads_per_sm) / threads, 1,
                             kMostBlocks);
}

int64_t parts_with_room(const Workload& work, const Plan& plan, int64_t blocks_per_sm, const Target& target) {
  const int64_t room = blocks_per_sm * target.sm_count / ceil_div(work.rows, plan.rows.tile());
  return std::min(room, ceil_div(work.columns, plan.columns.tile()));
}

int64_t row_blocks_for(int64_t rows, int64_t columns, const Target& target, const PlanHints& hints) {
  // With fewer rows than this for each block, its partial totals are too large a share of the traffic.
  constexpr int64_t kLeastRows = 4;
  const RowCover cover = cover_of(columns, target, hints);
  int64_t blocks = cover.blocks_per_sm * target.sm_count / cover.parts;
  // A cluster stays within one group of SMs, so some SMs go unused, and one block too many is a second wave.
  if (cover.parts > 2) blocks -= blocks / 7;
  return cover.parts <= target.cluster_size && blocks > 1 && rows >= kLeastRows * blocks ? blocks : 0;
}

}  // namespace nvfuser
