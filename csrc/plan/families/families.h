#pragma once

// The heuristics of each family of kernels. They choose how threads cover the work; `propose` makes the other choices.

#include "plan/constraints.h"
#include "plan/traffic.h"
#include "target/target.h"

namespace nvfuser {

/// What every family's heuristics are given, and the rules that several of them share.
struct Problem {
  const Workload& work;
  const Target& target;
  const Constraints& constraints;
  Traffic traffic;
  /// A block has at most this many threads: the target's limit, or fewer if so many would outgrow shared memory.
  int64_t most_threads;

  int64_t block(int64_t wanted) const { return std::min(wanted, most_threads); }
  /// A small block, or a medium one if its threads would move too little.
  int64_t small_block(int64_t elements_per_thread) const;
  /// Returns an unroll factor that keeps `bytes` in flight, unless that leaves the GPU short of threads. All or nothing
  /// makes fewer kernels.
  int64_t unroll_for(int64_t width, int64_t bytes, bool is_all_or_nothing = false) const;
  /// The same, for work of any size.
  int64_t most_unroll_for(int64_t width, int64_t bytes) const;
  /// The most vectors of each operand that a thread can keep between passes.
  int64_t persistent_unroll(int64_t width) const;
  /// How many neighbouring threads cover a cache line.
  int64_t threads_in_line(int64_t width) const;
  int64_t width_along_columns(const std::optional<Index>& peeled_for) const;
  /// Loops over the tiles of a row, and shares the row among blocks if there are too few rows to fill the GPU.
  Choices streamed(Choices choices, int64_t registers) const;
  /// How many blocks can share each row, if they are to run as one wave and each is to have a tile.
  int64_t blocks_with_room(const Choices& choices, int64_t blocks_per_sm) const;
};

Choices propose_pointwise(const Problem& problem);
Choices propose_pointwise_rows(const Problem& problem);
Choices propose_pointwise_columns(const Problem& problem);
Choices propose_transpose(const Problem& problem);
Choices propose_inner_reduction(const Problem& problem);
Choices propose_outer_reduction(const Problem& problem);
Choices propose_inner_outer_reduction(const Problem& problem);
/// For an inner reduction of short rows, if some of its tensors are better moved through shared memory.
std::optional<Choices> propose_through_shared_memory(const Graph& graph, const Problem& problem);

/// How many blocks should loop over these rows if they keep this many partial sums of the columns; 0 if they should
/// not.
int64_t row_blocks_for(int64_t rows, int64_t columns, int64_t sums, const Target& target,
                       const Constraints& constraints);

/// `choices` with what the constraints fix, and as few other changes as that needs. Refuses, naming it, what cannot be.
Choices constrained(Choices choices, const Problem& problem);

}  // namespace nvfuser
