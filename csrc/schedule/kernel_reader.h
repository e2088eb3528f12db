#pragma once

// What the parts of `read_schedule` share.

#include <algorithm>

#include "schedule/nest.h"
#include "schedule/stages.h"

namespace nvfuser {

struct PlacedTensor {
  const TensorView* tensor;
  NodeId node;
  /// What each position of its loops evaluates: itself, or a reduction's operand.
  NodeId evaluated;
  LoopPath path;
  Nest nest;
  /// There is one for each loop of its path, with what any tensor in that loop asked for.
  std::vector<ParallelType> types;
  /// For a reduction across blocks, this is the tensor of their partial results.
  NodeId partials = -1;

  int64_t extent(size_t depth) const { return nest.extent(nest.loops()[depth]).value; }
  /// Its own axis for that loop, or the next.
  int64_t axis_at(size_t depth) const { return std::ranges::lower_bound(path.depths, depth) - path.depths.begin(); }
  bool reduces(size_t depth) const { return extent(depth) > 1 && tensor->axis(axis_at(depth))->isReduction(); }
  /// Returns "tensor: axis N", to start a refusal with.
  std::string named(size_t depth) const;
};

/// A stage while it is being read.
struct StageDraft {
  const PlacedTensor& placed;
  /// Whether this kernel writes it to global memory.
  bool is_stored;
  Nest::Point point;
  /// This is the point with every reduced loop at 0.
  Nest::Point result_point;
};

/// `is_loaded` marks the nodes that a stage reads, and does not compute on its own behalf.
Schedule read_kernel(const Graph& graph, std::vector<StageDraft> drafts, const std::vector<bool>& is_loaded,
                     const Target& target);

/// Gives the stages their storages and reads, and refuses a read of what may not be there.
void place_results(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, const Target& target);

/// Chooses the stages' `vector_loads`, and refuses a vector that cannot be one. Expects `place_results`.
void check_vectors(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts);

}  // namespace nvfuser
