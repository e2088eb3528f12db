#pragma once

#include <array>

#include "plan/reduction_group.h"
#include "plan/workload.h"

namespace nvfuser {

/// A kernel's choices and all that follows from them, so that lowering decides nothing.
struct Plan : Choices {
  /// Its reductions are made online, and its results read back, as the choices say.
  Workload work;
  /// If rows are peeled, their vectors align with this offset.
  std::optional<Index> peeled_for;
  /// These loads go through the pipeline stages.
  std::vector<ValueId> staged_loads;
  /// L2 is asked for these ahead of their use.
  std::vector<ValueId> prefetched_loads;
  /// Each pass leaves these values in registers for later ones.
  std::vector<std::vector<ValueId>> kept;
  int64_t shared_bytes = 0;

  Traced column_iterations() const { return Choices::column_iterations(work.columns); }
  /// How many times the kernel is launched.
  int64_t launches() const;
  /// A streamed variance moves its pivot after this many tiles.
  int64_t tiles_between_pivots() const;
};

/// It derives, and chooses nothing.
Plan make_plan(const Graph& graph, Workload work, const Choices& choices);

/// Says why the plan cannot run on the target, if it cannot. This is the verifier of plans.
std::optional<std::string> fault_in(const Plan& plan, const Target& target);

/// The plan in words.
std::string describe(const Plan& plan);

/// The threads that share a row, and those of a block that share a column.
ReductionGroup row_group(const Workload& work, const Choices& choices);
ReductionGroup column_group(const Workload& work, const Choices& choices);
/// Whether the plan's GridOrder applies.
inline bool is_pointwise_in_rows(const Workload& work) { return work.is_pointwise && work.columns > 1; }
/// How many blocks share out the rows.
Traced row_blocks_of(const Workload& work, const Choices& choices);
std::array<Traced, 3> grid_of(const Workload& work, const Choices& choices);

/// The shared memory that reductions, scans and transposes take, which is all but that of the pipeline stages.
int64_t exchanged_bytes(const Graph& graph, const Workload& work, const Choices& choices);
/// How many columns from its origin the vectors of a tile may lie in.
inline int64_t columns_spanned(const Choices& choices) {
  return choices.columns.tile() + (choices.peels ? choices.columns.vector_width - 1 : 0);
}
/// An odd number of words from one column of a transposed tile to the next spreads both directions over the banks.
inline int64_t transposed_pitch(const Choices& choices, DataType dtype) {
  return choices.rows.tile() + ceil_div(4, dataTypeSize(dtype));
}

}  // namespace nvfuser
