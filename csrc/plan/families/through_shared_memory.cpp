// A block that takes many short rows can move a tensor in the order of its memory, and deal the elements out to its
// threads in shared memory. That serves odd rows, whose stores would each fill only part of a sector, and operands that
// run down the rows.

#include <algorithm>

#include "plan/families/families.h"
#include "plan/plan.h"
#include "plan/runs.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

bool gains_by_runs(const Graph& graph, const Problem& problem) {
  const Workload& work = problem.work;
  // Wider elements fill more of each sector, and need fewer kernels without runs.
  if (work.columns > fitted::kLongestRowOfRun || problem.traffic.widest() > 2 ||
      problem.traffic.width_along(Workload::kColumn, work.columns) > 1)
    return false;
  const auto is_a_run = [&](const auto& access) { return is_run(graph, work, access); };
  const int64_t stores = std::ranges::count_if(work.flow.writes, is_a_run);
  // Scattered loads find their lines in the cache, so only stores gain over single elements.
  if (!problem.traffic.misaligned_rows()) return stores > 0;
  // Peeling is quicker if it keeps the threads busy, or if it lets the elements of a vector share a random draw.
  const bool fills_line = fitted::kShortestPeeledLine < work.columns && work.columns <= fitted::kLongestPeeledLine;
  if (work.transposed.empty() && (problem.traffic.draws() || (fills_line && stores > 0))) return false;
  // Other operands would be loaded singly, where a peeled row loads them in vectors.
  int64_t balance = stores;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& value = work.flow[id];
    if (value.kind == FlowKind::Load && work.variations[id].by_column && std::ranges::count(work.transposed, id) == 0)
      balance += is_a_run(value) ? 1 : -1;
  }
  return balance > 0;
}

/// With few threads in a row there are few shuffles, but a transposed tile needs more threads to fill it.
Choices moving_runs(const Problem& problem) {
  const int64_t columns = problem.work.columns;
  const bool transposes = !problem.work.transposed.empty();
  // A block that stores no elements needs twice as many to move enough.
  const int64_t own = fitted::kElementsOfRun * (problem.work.writes_elements() ? 1 : 2);
  const int64_t threads = ceil_pow2(ceil_div(columns, transposes ? fitted::kElementsOfRun / 2 : own));
  // Rounding lets neighbouring lengths share a kernel.
  const int64_t unroll = std::max<int64_t>(round_up(ceil_div(columns, threads), 2), 6);
  const int64_t row_unroll = !transposes && 2 * unroll < fitted::kElementsOfRun ? 2 : 1;
  const int64_t block = transposes ? fitted::kMediumBlock : fitted::kSmallBlock;
  return {.rows = {1, std::max(block / threads, Node::kVectorBytes), row_unroll},
          .columns = {1, threads, unroll},
          .transposes = transposes,
          .moves_runs = true};
}

/// More threads in a row would meet in the same banks.
std::optional<Choices> transposing(const Problem& problem) {
  const std::optional<Index> peeled_for = problem.traffic.misaligned_rows();
  const int64_t width = problem.width_along_columns(peeled_for);
  const int64_t vectors = peeled_for ? problem.work.columns / width : ceil_div(problem.work.columns, width);
  const int64_t threads = std::clamp(ceil_pow2(vectors), fitted::kLeastScalarThreads, fitted::kShortestTransposed);
  const int64_t unroll = ceil_div(vectors, threads);
  // With over a quarter of its threads idle, a tile gains nothing.
  if (unroll == 1 && threads == fitted::kShortestTransposed && 4 * vectors < 3 * threads) return std::nullopt;
  if (unroll * width * std::ssize(problem.work.transposed) > fitted::kMostTransposedInRow) return std::nullopt;
  return Choices{.rows = {1, fitted::kShortestTransposed * (unroll <= 2 ? 2 : 1)},
                 .columns = {width, threads, unroll},
                 .peels = peeled_for.has_value(),
                 .transposes = true,
                 .transposed_width = std::min(problem.traffic.transposed_width(), width)};
}

}  // namespace

std::optional<Choices> propose_through_shared_memory(const Graph& graph, const Problem& plain) {
  const Workload& work = plain.work;
  const Constraints& constraints = plain.constraints;
  // A small kernel is bound by latency, which the barriers would add to.
  const bool is_small =
      !constraints.unroll && work.rows * work.columns < fitted::kLeastDealtElements * plain.target.sm_count;
  if (is_small || work.rows == 1 || work.scan || work.least_vector_width > 1 || constraints.is_edited() ||
      constraints.is_general || std::ranges::count(work.flow.values, FlowKind::CheckedIndex, &Flow::kind) != 0)
    return std::nullopt;
  std::vector<ValueId> loads = plain.traffic.loads_down_rows();
  // Where the columns of an operand are close together, the cache serves as well.
  const auto is_close = [&](ValueId id) { return work.flow[id].index.scale_of(Workload::kColumn) < kWarp; };
  if (std::ranges::all_of(loads, is_close)) loads.clear();
  if (std::ssize(loads) > fitted::kMostTransposed) return std::nullopt;
  const auto chosen = [&](const Problem& problem) -> std::optional<Choices> {
    std::optional<Choices> choices = gains_by_runs(graph, problem)     ? moving_runs(problem)
                                     : problem.work.transposed.empty() ? std::nullopt
                                                                       : transposing(problem);
    const bool fits = choices && choices->threads() <= problem.most_threads &&
                      exchanged_bytes(graph, problem.work, *choices) <= problem.target.shared_bytes_for_each(2);
    if (!fits || choices->threads() * constraints.least_registers > problem.target.registers_per_sm)
      return std::nullopt;
    // Left to itself, the compiler saves registers by making such loads wait for each other.
    const int64_t own = choices->columns.unroll * choices->columns.vector_width;
    const bool loads_much =
        choices->transposes ? own <= fitted::kFewTransposedInRow
                            : work.writes_elements() && own * problem.traffic.read_bytes() >= fitted::kManyDealtBytes;
    if (const int64_t registers = std::max(constraints.least_registers, loads_much ? fitted::kLightRegisters : 0))
      choices->blocks_per_sm = problem.target.blocks_per_sm_with(registers, choices->threads());
    return choices;
  };
  if (loads.empty()) return chosen(plain);
  Workload staged = work;
  staged.transposed = std::move(loads);
  return chosen({staged, plain.target, constraints, {graph, staged}, plain.most_threads});
}

}  // namespace nvfuser
