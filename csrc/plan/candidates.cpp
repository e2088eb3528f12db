#include <algorithm>

#include "plan/plan.h"
#include "plan/propose.h"
#include "support/exceptions.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// Each fixes one choice at a neighbour of its proposed value, and leaves the heuristics to adapt the rest.
std::vector<Constraints> neighbours_of(const Choices& proposal, const Workload& work, const Constraints& given) {
  std::vector<Constraints> all;
  const auto around = [&]<class Kind>(Fixed<int64_t> Kind::* field, int64_t value) {
    for (const int64_t other : {value / 2, value * 2}) {
      Kind fixed;
      (fixed.*field).value = other;
      all.emplace_back(given).fixed = fixed;
    }
  };
  const Family family = work.family();
  const Tiling& inner = work.columns > 1 && work.columns_are_inner ? proposal.columns : proposal.rows;
  if (family == Family::Pointwise || family == Family::PointwiseRows) {
    around(&PointwiseConstraints::vector_width, inner.vector_width);
    around(&PointwiseConstraints::inner_threads, inner.threads);
  } else if (!work.is_pointwise) {
    around(&ReductionConstraints::vector_width, inner.vector_width);
    around(&ReductionConstraints::threads_per_row, proposal.columns.threads);
    around(&ReductionConstraints::threads_per_block, proposal.threads());
    around(&ReductionConstraints::cluster_size, proposal.split == Split::Cluster ? proposal.blocks_per_row : 1);
    all.emplace_back(given).fixed = ReductionConstraints{.is_persistent = {.value = !proposal.is_persistent}};
  }
  // A kernel with partial sums got its number of blocks from the unroll factor, before it was planned.
  for (int64_t unroll = 1; unroll <= fitted::kMostUnroll && !work.row_blocks; unroll *= 2)
    all.emplace_back(given).unroll = unroll;
  return all;
}

/// Each halves or doubles one side of the tile.
std::vector<Choices> other_transposes(const Choices& proposal, const Workload& work) {
  std::vector<Choices> all;
  // A thread of a peeled tile has only one row.
  for (const auto side : {&Choices::columns, &Choices::rows}) {
    if (proposal.peels && side == &Choices::rows) continue;
    for (const int64_t unroll : {(proposal.*side).unroll / 2, (proposal.*side).unroll * 2}) {
      Choices other = proposal;
      (other.*side).unroll = unroll;
      if (other.rows.tile() * other.columns.tile() < other.threads() * other.transposed_width || unroll == 0) continue;
      other.blocks_per_row = 1;
      other.blocks_per_row = other.column_iterations(work.columns);
      all.push_back(other);
    }
  }
  return all;
}

/// Each lets an SM hold one block more or fewer, which changes the registers of a thread.
std::vector<Choices> other_occupancies(const Choices& proposal, const Target& target) {
  std::vector<Choices> all;
  const int64_t usual = proposal.blocks_per_sm
                            ? proposal.blocks_per_sm
                            : target.blocks_per_sm_with(fitted::kStreamingRegisters, proposal.threads());
  for (const int64_t blocks : {usual - 1, usual + 1}) {
    if (blocks < 1 || blocks * proposal.threads() > target.threads_per_sm || blocks > fitted::kMostBlocksPerSm)
      continue;
    Choices& other = all.emplace_back(proposal);
    other.blocks_per_sm = blocks;
    other.fills_sm &= blocks > usual;
    if (other.split == Split::Grid) other.blocks_per_row = std::max<int64_t>(other.blocks_per_row * blocks / usual, 2);
  }
  return all;
}

/// Each turns one technique on or off, and leaves the tiles as they are.
std::vector<Choices> variants_of(const Choices& proposal, const Workload& work) {
  std::vector<Choices> all;
  const auto flip = [&](bool Choices::* field) { all.emplace_back(proposal).*field = !(proposal.*field); };
  if (work.family() == Family::Transpose) all.emplace_back(proposal).transposed_width = 1;
  all.emplace_back(proposal).early_blocks = 0;
  if (work.is_pointwise) return all;
  for (const auto field : {&Choices::is_online, &Choices::reads_back}) {
    // Which loads can be staged depends on both.
    if (proposal.stages == 0) flip(field);
  }
  for (const auto field : {&Choices::keeps_values, &Choices::prefetches}) flip(field);
  if (row_group(work, proposal).can_regroup()) flip(&Choices::regroups_rows);
  if (work.row_blocks && column_group(work, proposal).can_regroup()) flip(&Choices::regroups_columns);
  Choices& unstaged = all.emplace_back(proposal);
  unstaged.stages = unstaged.persistent_tiles = 0;
  unstaged.fills_sm = false;
  return all;
}

}  // namespace

std::vector<Choices> candidates(const Graph& graph, const Workload& work, const Target& target,
                                Constraints constraints) {
  constraints.candidate.clear();
  std::vector<Choices> all{propose(graph, work, target, constraints)};
  const Choices proposal = all[0];
  const auto offer = [&](const Choices& choices) {
    const Plan plan = make_plan(graph, work, choices);
    const bool is_idle =
        (plan.is_online && !plan.work.has_online_reductions()) || (plan.reads_back && plan.work.read_back.empty());
    if (!is_idle && !fault_in(plan, target) && std::ranges::count(all, choices) == 0) all.push_back(choices);
  };
  for (const Constraints& neighbour : neighbours_of(proposal, work, constraints)) {
    try {
      offer(propose(graph, work, target, neighbour));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a neighbour that is refused is no candidate
    }
  }
  for (const Choices& choices : variants_of(proposal, work)) offer(choices);
  if (work.family() == Family::Transpose) std::ranges::for_each(other_transposes(proposal, work), offer);
  if (!work.is_pointwise && !work.row_blocks) std::ranges::for_each(other_occupancies(proposal, target), offer);
  return all;
}

}  // namespace nvfuser
