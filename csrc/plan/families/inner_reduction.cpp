#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// Narrow vectors cannot afford to find their run of memory by a division each.
int64_t idle_threads(const Problem& problem, int64_t width, int64_t threads) {
  const std::optional<int64_t> run = problem.traffic.run_in_row();
  if (!run || *run % width != 0 || width * problem.traffic.widest() >= Node::kVectorBytes) return 0;
  const int64_t idle = threads % (*run / width);
  return 8 * idle <= threads ? idle : 0;
}

/// A large kernel with much arithmetic is bound by instructions. Half the threads save some if they fit the row more
/// closely, or if each then shares its set-up among more random draws.
bool gains_by_halving(const Problem& problem, int64_t vectors, int64_t threads) {
  const int64_t unroll = ceil_div(2 * vectors, threads);
  if (problem.work.rows * threads < fitted::kManyThreads * problem.target.sm_count ||
      problem.work.passes().size() < 3 || threads < 2 * fitted::kLeastScalarThreads || threads > fitted::kMediumBlock ||
      unroll >= fitted::kMostUnroll)
    return false;
  const bool fits_closely = unroll % 2 == 1 && unroll * problem.traffic.kept_bytes() * 8 <= fitted::kPersistentBytes;
  return unroll > 1 && (fits_closely || (problem.traffic.draws() && unroll <= fitted::kMostUnroll / 2));
}

/// How many threads a row should have, if a block could be of any size.
int64_t threads_along(const Problem& problem, int64_t width, int64_t vectors, int64_t unroll, bool is_peeled) {
  const bool has_spare_threads =
      problem.work.rows * vectors < fitted::kMostUnroll / 2 * fitted::kBusyThreads * problem.target.sm_count;
  // Scattered loads find their lines in the cache, where scattered stores would each go to L2.
  if (width == 1 && !has_spare_threads && !problem.work.writes_elements() && vectors <= 4 * fitted::kMostScalarUnroll)
    return vectors <= fitted::kMostInOwnRow
               ? 1
               : std::max<int64_t>(ceil_pow2(ceil_div(vectors, fitted::kMostScalarUnroll)), 2);
  // A few vectors over a power of two are worth one more unrolled iteration, not twice the threads.
  const int64_t most_of_them = unroll > 1 && vectors > fitted::kMediumBlock ? vectors - vectors / 8 : vectors;
  // Elements one at a time are bound by instructions, so there fewer shuffles matter more than whole cache lines.
  int64_t least = width == 1 ? fitted::kLeastScalarThreads : problem.threads_in_line(width);
  // With this many, one iteration takes both ends of a peeled row.
  if (is_peeled && vectors > 2 * width) least = std::max(least, 2 * width);
  const int64_t threads = ceil_pow2(std::max(ceil_div(most_of_them, unroll), std::min(vectors, least)));
  // Three steps are quicker than two with a quarter of the threads idle, if they are whole or a row has many passes.
  const bool suits_three =
      problem.work.passes().size() > 2 ? ceil_div(2 * vectors, threads) == 3 : 2 * vectors == 3 * threads;
  if (suits_three && !is_peeled && unroll > 1 && width * problem.traffic.widest() == Node::kVectorBytes &&
      threads >= std::max<int64_t>(least, 8) && problem.traffic.kept_bytes() > 0)
    return threads / 2;
  if (width * problem.traffic.widest() == Node::kVectorBytes && gains_by_halving(problem, vectors, threads))
    return threads / 2;
  // Where the GPU has threads to spare, leaving some idle lets short rows share kernels.
  return has_spare_threads && unroll == 1 && (threads == 2 || threads == 8) ? 2 * threads : threads;
}

/// Twice the threads are quicker than padding where a kernel would crowd the SMs. Its registers are estimated, since a
/// plan that depended on a compiled kernel's would differ for a general one.
bool gains_by_doubling(const Problem& problem, const Choices& choices) {
  const Workload& work = problem.work;
  const Tiling& columns = choices.columns;
  const int64_t blocks = ceil_div(work.rows, choices.rows.tile());
  const int64_t in_sm = blocks * choices.threads() / problem.target.sm_count;
  if (in_sm < fitted::kLeastDoubledThreads || in_sm > fitted::kMostDoubledThreads || choices.blocks_per_row > 1 ||
      columns.vector_width == 1 || columns.unroll == 1 || 2 * columns.threads > problem.block(fitted::kLargeBlock) ||
      problem.constraints.unroll || problem.constraints.bundle || problem.constraints.is_edited())
    return false;
  // The peeled ends cost each thread instructions in every pass, so more threads would add too many.
  if (choices.peels && work.passes().size() > 2) return false;
  int64_t registers = fitted::kBaseRegisters;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (work.flow[id].kind != FlowKind::Load || !work.variations[id].by_column) continue;
    const int64_t bytes = columns.unroll * columns.vector_width * dataTypeSize(work.flow[id].dtype);
    registers += work.is_shared_by_rows(id) ? fitted::kOperandRegisters
                                            : ceil_div(fitted::kVectorRegisters * bytes, Node::kVectorBytes);
  }
  return problem.target.is_crowded_by(blocks,
                                      problem.target.blocks_per_sm_with(round_up(registers, 8), choices.threads()));
}

/// The blocks that hold a row in their registers.
struct Holders {
  int64_t threads;
  int64_t blocks;
  int64_t blocks_per_sm = 0;
};

/// The blocks whose registers should hold a long row between passes, if any.
std::optional<Holders> holders_of_row(const Problem& problem, int64_t width, int64_t vectors, int64_t wanted,
                                      bool fits_shared_memory) {
  const int64_t medium = std::min(fitted::kMediumBlock, problem.most_threads);
  const int64_t large = std::min(fitted::kLargeBlock, problem.most_threads);
  const int64_t needed = ceil_div(vectors, problem.persistent_unroll(width));
  const int64_t to_fill_gpu = std::min(floor_pow2(problem.target.sm_count / problem.work.rows), wanted / large);
  const auto has_registers = [&](int64_t threads) {
    return threads * problem.constraints.least_registers <= problem.target.registers_per_sm;
  };
  const bool rows_are_few = to_fill_gpu > 2;
  if (rows_are_few && 2 * to_fill_gpu <= problem.target.cluster_size && needed <= 2 * to_fill_gpu * medium)
    return Holders{medium, 2 * to_fill_gpu};
  // Single elements are too little work to repay a cluster's exchange.
  const int64_t alone = width == 1 && has_registers(problem.most_threads) ? problem.most_threads : large;
  if (!rows_are_few && needed <= alone) {
    const int64_t threads = std::max(ceil_pow2(needed), medium);
    // Two blocks for each row spread it over SMs that would idle, unless the kernel is too small to repay their
    // exchange.
    const int64_t sms = problem.target.sm_count;
    if (2 * problem.work.rows <= (threads == medium ? 3 : 1) * sms && width > 1 && problem.target.cluster_size > 1 &&
        !problem.work.scan && problem.work.rows * problem.work.columns >= fitted::kLeastDealtElements * sms &&
        2 * vectors > 7 * threads)
      return Holders{threads, 2,
                     threads == large ? problem.target.blocks_per_sm_with(fitted::kStreamingRegisters, threads) : 0};
    // With registers for a third, blocks that start early would crowd onto some of the SMs.
    const bool is_one_wave = threads == fitted::kLargeBlock && problem.work.rows <= 2 * problem.target.sm_count;
    return Holders{threads, 1,
                   is_one_wave ? problem.target.blocks_per_sm_with(fitted::kStreamingRegisters, threads) : 0};
  }
  // Twice the elements, or a few more, cost less than larger blocks or passing through shared memory, unless they
  // spill.
  const int64_t in_cluster = medium * problem.target.cluster_size;
  const int64_t registers = std::max(needed <= 2 * in_cluster ? fitted::kLightRegisters : fitted::kManyRegisters,
                                     problem.constraints.least_registers);
  const bool may_stretch =
      !rows_are_few && problem.target.cluster_size > 1 && width > 1 && registers <= fitted::kManyRegisters;
  if (may_stretch && in_cluster < needed && 2 * needed <= 5 * in_cluster)
    return Holders{medium, problem.target.cluster_size, problem.target.blocks_per_sm_with(registers, medium)};
  for (int64_t size = rows_are_few ? large : medium; size <= problem.most_threads; size *= 2) {
    // An SM holds too few large blocks to hide their wait for each other.
    if (size > medium && !rows_are_few && fits_shared_memory) break;
    // A few vectors over a power of two are worth one more unrolled iteration, not twice the blocks.
    const int64_t most_of_them = width == 1 || problem.constraints.least_registers ? needed : needed - needed / 9;
    const int64_t blocks =
        std::max(ceil_pow2(ceil_div(most_of_them, size)), std::min(to_fill_gpu, problem.target.cluster_size));
    if (blocks <= problem.target.cluster_size && has_registers(size)) return Holders{size, blocks};
  }
  return std::nullopt;
}

/// Loops over the tiles of a row, with blocks few enough, or in clusters large enough, to keep most of them in shared
/// memory.
std::optional<Choices> in_shared_memory(const Problem& problem, Choices choices) {
  if (!problem.target.has_async_copies() || problem.work.scan || choices.columns.vector_width == 1) return std::nullopt;
  const auto fits = [&] {
    return choices.column_iterations(problem.work.columns) * choices.columns.tile() * problem.traffic.kept_bytes() +
               fitted::kExchangeBytes <=
           problem.target.shared_bytes_for_each(choices.blocks_per_sm);
  };
  choices.is_persistent = false;
  choices.blocks_per_sm = 3;
  while (!fits() && 2 * choices.blocks_per_row <= problem.target.cluster_size) choices.blocks_per_row *= 2;
  if (!fits()) choices.blocks_per_sm = 2;
  if (!fits()) {
    choices.blocks_per_sm = 1;
    choices.columns.threads = problem.block(fitted::kLargeBlock);
  }
  choices.split = choices.blocks_per_row > 1 ? Split::Cluster : Split::Block;
  return problem.work.rows * choices.blocks_per_row >= problem.target.sm_count ? std::optional(choices) : std::nullopt;
}

/// One of many reductions to a single number, which take the same loop whatever their lengths.
Choices in_bundle(const Problem& problem, const BundleSize& bundle) {
  const int64_t width = problem.width_along_columns(std::nullopt);
  Choices choices{
      .columns = {width, problem.block(fitted::kMediumBlock), problem.unroll_for(width, fitted::kBytesInFlight / 2)},
      .is_persistent = false};
  const int64_t in_block = fitted::kBundledTiles * choices.columns.tile();
  if (bundle.most_in_one <= in_block) return choices;
  choices.split = Split::Grid;
  choices.blocks_per_row = std::clamp<int64_t>(ceil_div(problem.work.columns, in_block), 2, kMostGridY);
  return choices;
}

}  // namespace

/// Neighbouring threads share a row.
Choices propose_inner_reduction(const Problem& problem) {
  if (problem.constraints.bundle && problem.work.rows == 1 && !problem.work.scan && problem.work.passes().size() == 1)
    return in_bundle(problem, *problem.constraints.bundle);
  const std::optional<Index> peeled_for = problem.work.scan ? std::nullopt : problem.traffic.misaligned_rows();
  const int64_t width = problem.width_along_columns(peeled_for);
  const int64_t vectors = peeled_for ? problem.work.columns / width : ceil_div(problem.work.columns, width);
  // With fewer threads for each row, a block has more rows, and uses more of each sector of a transposed operand.
  int64_t bytes = fitted::kBytesInFlight * (problem.traffic.loads_down_rows().empty() ? 1 : fitted::kMostUnroll);
  // Loads that come from the cache take registers too.
  // So do loads in a peeled row whose offsets need a division for each element.
  const std::vector<ValueId> loads = problem.work.element_loads(problem.work.passes().back());
  const auto divides = [&](ValueId id) { return !problem.work.flow[id].index.is_affine(); };
  if (std::ssize(loads) >= fitted::kManyLoads || (peeled_for && std::ranges::count_if(loads, divides) > 1)) bytes /= 2;
  const int64_t unroll = problem.unroll_for(width, bytes, width * problem.traffic.widest() < Node::kVectorBytes);
  const int64_t threads = threads_along(problem, width, vectors, unroll, peeled_for.has_value());
  const auto one_tile = [&](int64_t row_threads, int64_t blocks, int64_t blocks_per_sm = 0) {
    const int64_t idle =
        problem.work.scan || vectors <= 2 * row_threads * blocks ? 0 : idle_threads(problem, width, row_threads);
    int64_t column_unroll = ceil_div(vectors, (row_threads - idle) * blocks);
    if (width == 1 && column_unroll < fitted::kMostUnroll) column_unroll = ceil_pow2(column_unroll);  // fewer kernels
    const int64_t row_unroll = peeled_for || problem.work.scan ? 1 : std::max<int64_t>(unroll / 2 / column_unroll, 1);
    return Choices{
        .rows = {1, std::max<int64_t>(problem.small_block(width * column_unroll * row_unroll) / row_threads, 1),
                 row_unroll},
        .columns = {width, row_threads, column_unroll, idle},
        .peels = peeled_for.has_value(),
        .split = blocks > 1 ? Split::Cluster : Split::Block,
        .blocks_per_row = blocks,
        .blocks_per_sm = blocks_per_sm};
  };
  const auto uncrowded = [&](const Choices& choices) {
    return gains_by_doubling(problem, choices) ? one_tile(2 * choices.columns.threads, 1) : choices;
  };
  if (threads <= std::min(unroll == 1 ? fitted::kLargeBlock : fitted::kMediumBlock, problem.most_threads))
    return uncrowded(one_tile(threads, 1));
  const Choices looping{.columns = {width, problem.block(fitted::kMediumBlock), unroll},
                        .peels = peeled_for.has_value()};
  if (problem.traffic.kept_bytes() == 0) {
    const Choices streamed = problem.streamed(looping, fitted::kStreamingRegisters);
    const int64_t needed = ceil_pow2(ceil_div(vectors, looping.columns.threads * fitted::kMostLoneUnroll));
    if (width > 1 && needed <= 2 && problem.work.rows >= problem.target.sm_count && !problem.work.scan)
      return one_tile(looping.columns.threads, 1);
    const int64_t blocks = needed == 1 ? 1 : std::max(needed, fitted::kLeastGridSplit);
    const bool is_one_tile = streamed.split != Split::Block && width > 1 && blocks <= problem.target.cluster_size;
    return is_one_tile ? one_tile(looping.columns.threads, blocks) : streamed;
  }
  const std::optional<Choices> in_shared = in_shared_memory(problem, looping);
  if (const auto holders = holders_of_row(problem, width, vectors, threads, in_shared && in_shared->blocks_per_sm > 1))
    return uncrowded(one_tile(holders->threads, holders->blocks, holders->blocks_per_sm));
  return in_shared ? *in_shared : problem.streamed(looping, fitted::kStreamingRegisters);
}

}  // namespace nvfuser
