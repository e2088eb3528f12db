#include "plan/propose.h"

#include "plan/families/families.h"
#include "plan/named_candidate.h"
#include "plan/plan.h"
#include "plan/staging.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

Choices by_family(const Problem& problem) {
  switch (problem.work.family()) {
    case Family::Pointwise:
      return propose_pointwise(problem);
    case Family::PointwiseRows:
      return propose_pointwise_rows(problem);
    case Family::PointwiseColumns:
      return propose_pointwise_columns(problem);
    case Family::Transpose:
      return propose_transpose(problem);
    case Family::InnerReduction:
      return propose_inner_reduction(problem);
    case Family::OuterReduction:
      return propose_outer_reduction(problem);
    case Family::InnerOuterReduction:
      return propose_inner_outer_reduction(problem);
    case Family::Product:
      break;
  }
  NVF_UNREACHABLE();
}

/// How threads cover the work, and how they combine their results.
Choices tiled(const Problem& problem) {
  const Workload& work = problem.work;
  Choices choices = by_family(problem);
  if (const int64_t registers = problem.constraints.least_registers)
    choices.blocks_per_sm = problem.target.blocks_per_sm_with(registers, choices.threads());
  choices = constrained(choices, problem);
  choices.regroups_rows = !work.is_pointwise && !work.scan && row_group(work, choices).gains_by_regrouping();
  choices.regroups_columns = work.row_blocks && column_group(work, choices).gains_by_regrouping();
  return choices;
}

/// Whether a pass reads memory again, waits for other blocks, keeps a long transposed row in registers, or is all that
/// a large block keeps its row for.
bool has_expensive_passes(const Workload& work, const Choices& choices) {
  if (work.is_pointwise) return false;
  return !choices.is_persistent || choices.blocks_per_row > 1 ||
         (choices.transposes && !choices.moves_runs &&
          choices.columns.unroll > (choices.peels ? 2 : fitted::kMostUnroll / 2)) ||
         (choices.columns.threads > fitted::kMediumBlock && choices.columns.unroll > 1 && !work.writes_elements());
}

/// Whether blocks that take turns to load and to compute ask for too little to keep memory busy.
bool leaves_memory_idle(const Problem& problem, const Choices& choices) {
  const int64_t bytes =
      problem.work.row_blocks * choices.rows.tile() * problem.work.columns * problem.traffic.read_bytes();
  return bytes < problem.target.bytes_per_second / 1'000'000'000 * fitted::kNanosecondsInFlight;
}

/// Scattered elements would each be a request to L2.
bool can_prefetch(const Workload& work, const Choices& choices) {
  const Tiling& inner = work.columns > 1 && work.columns_are_inner ? choices.columns : choices.rows;
  return work.transposed.empty() && !choices.transposes &&
         (inner.vector_width > 1 || inner.threads >= (work.row_blocks ? kWarp / 2 : kWarp));
}

/// The blocks of a bundle would first have to find their tasks. Of a window with padding, only the centre could be
/// asked for, which pays only in a small kernel.
bool gains_by_early_tiles(const Problem& problem, const Choices& choices) {
  const auto is_padded = [](const Flow& value) { return value.kind == FlowKind::Load && !value.when.is_true(); };
  const bool is_window = std::ranges::count_if(problem.work.flow.values, is_padded) >= fitted::kLeastWindow;
  const bool fills_gpu = problem.work.rows > choices.rows.vector_width * fitted::kBusyThreads * problem.target.sm_count;
  // A deep tile of a plain sum has enough in flight, and would only double its requests.
  const bool is_deep = problem.work.family() == Family::OuterReduction && choices.is_persistent &&
                       choices.rows.threads >= kWarp && choices.rows.vector_width > 1 &&
                       choices.columns.unroll > fitted::kMostLoneUnroll && problem.traffic.kept_bytes() == 0;
  return !problem.constraints.bundle && !is_deep && can_prefetch(problem.work, choices) && !(is_window && fills_gpu);
}

/// Makes the choices that follow from how the work is covered.
Choices completed(const Graph& graph, Problem& problem, Choices choices) {
  const Workload& work = problem.work;
  // Smaller blocks exchange less through shared memory.
  while (exchanged_bytes(graph, work, choices) > problem.target.shared_bytes_per_block && choices.threads() > kWarp) {
    problem.most_threads = choices.threads() / 2;
    choices = tiled(problem);
  }
  choices.is_online = work.has_online_reductions();
  choices.uses_dependent_launch = problem.target.has_dependent_launch();
  if (choices.uses_dependent_launch && gains_by_early_tiles(problem, choices))
    choices.early_blocks = problem.target.sm_count * ceil_div(fitted::kEarlyThreads, choices.threads());
  choices.prefetches = work.row_blocks && can_prefetch(work, choices) && leaves_memory_idle(problem, choices);
  choices.keeps_values = choices.is_persistent && !work.is_pointwise;
  if (choices.is_persistent) return choices;
  Workload streamed = work;
  read_back_results(graph, streamed);
  choices.reads_back = !streamed.read_back.empty();
  choose_stages(choices, graph, streamed, problem.target, exchanged_bytes(graph, work, choices));
  return choices;
}

}  // namespace

Choices propose(const Graph& graph, const Workload& work, const Target& target, const Constraints& constraints) {
  if (const auto* given = std::get_if<Choices>(&constraints.fixed)) return *given;
  if (!constraints.candidate.empty() && !constraints.is_edited())
    return named_candidate(candidates(graph, work, target, constraints), constraints.candidate);
  Problem problem{work, target, constraints, {graph, work}, target.threads_per_block};
  const auto covered = [&](const Problem& own) {
    const std::optional<Choices> dealt =
        work.family() == Family::InnerReduction ? propose_through_shared_memory(graph, own) : std::nullopt;
    return dealt ? *dealt : tiled(own);
  };
  const Choices choices = covered(problem);
  if (has_expensive_passes(work, choices)) {
    if (Workload paired = work; join_online_reductions(graph, paired)) {
      Problem online{paired, target, constraints, {graph, paired}, target.threads_per_block};
      return completed(graph, online, covered(online));
    }
  }
  return completed(graph, problem, choices);
}

}  // namespace nvfuser
