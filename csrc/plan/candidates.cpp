#include <algorithm>

#include "plan/plan.h"
#include "plan/propose.h"
#include "support/exceptions.h"

namespace nvfuser {
namespace {

/// Each fixes one choice at a neighbour of its proposed value, and leaves the heuristics to adapt the rest.
std::vector<Constraints> neighbours_of(const Choices& proposal, const Workload& work) {
  std::vector<Constraints> all;
  const auto around = [&]<class Kind>(Fixed<int64_t> Kind::* field, int64_t value) {
    for (const int64_t other : {value / 2, value * 2}) {
      Kind fixed;
      (fixed.*field).value = other;
      all.push_back({fixed});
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
    all.push_back({ReductionConstraints{.is_persistent = {.value = !proposal.is_persistent}}});
  }
  // A kernel with partial sums got its number of blocks from the unroll factor, before it was planned.
  if (!work.row_blocks) all.insert(all.end(), {{.unroll = 1}, {.unroll = 2}, {.unroll = 4}});
  return all;
}

/// Each turns one technique on or off, and leaves the tiles as they are.
std::vector<Choices> variants_of(const Choices& proposal, const Workload& work) {
  std::vector<Choices> all;
  const auto flip = [&](bool Choices::* field) { all.emplace_back(proposal).*field = !(proposal.*field); };
  if (work.family() == Family::Transpose) all.emplace_back(proposal).transposed_width = 1;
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
  return all;
}

}  // namespace

std::vector<Choices> candidates(const Graph& graph, const Workload& work, const Target& target) {
  std::vector<Choices> all{propose(graph, work, target)};
  const Choices proposal = all[0];
  const auto offer = [&](const Choices& choices) {
    const Plan plan = make_plan(graph, work, choices);
    const bool is_idle =
        (plan.is_online && !plan.work.has_online_reductions()) || (plan.reads_back && plan.work.read_back.empty());
    if (!is_idle && !fault_in(plan, target) && std::ranges::count(all, choices) == 0) all.push_back(choices);
  };
  for (const Constraints& constraints : neighbours_of(proposal, work)) {
    try {
      offer(propose(graph, work, target, constraints));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a neighbour that is refused is no candidate
    }
  }
  for (const Choices& choices : variants_of(proposal, work)) offer(choices);
  return all;
}

}  // namespace nvfuser
