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
  /// The stage's flow over its root coordinates, in place of its loops' positions.
  Dataflow general_flow;
};

/// `is_loaded` marks the nodes that a stage reads, and does not compute on its own behalf.
Schedule read_kernel(const Graph& graph, std::vector<StageDraft> drafts, const std::vector<bool>& is_loaded,
                     const Target& target);

/// Gives the stages their storages and reads, and refuses a read of what may not be there.
void place_results(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, const Target& target);

/// Chooses the stages' `vector_loads`, and refuses a vector that cannot be one. Expects `place_results`.
void check_vectors(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts);

/// Refuses a TMA copy or a load_matrix between the wrong memories, and axes that no such instruction covers.
void check_copy_type(const TensorView& tensor);
/// Refuses what inlining has made of the loops of a TMA tile.
void check_tile_loops(const PlacedTensor& placed);

/// Gives the TMA copies their `tile`, and refuses a layout that is not the hardware's. Expects `place_results`.
void read_tile_copies(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, const Target& target);

/// Gives stages their `ring`, and the schedule its `loaders`. Expects `read_tile_copies`.
void read_rings(Schedule& schedule, std::span<const StageDraft> drafts, const Target& target);

/// Gives stages their `matrices`. Expects `read_rings`.
void read_matrix_loads(Schedule& schedule, std::span<const StageDraft> drafts, const Target& target);

/// Refuses storages that outgrow shared memory once they have their slots, whole tiles and mbarriers.
void check_shared_memory(const Schedule& schedule, std::span<const StageDraft> drafts, const Target& target);

}  // namespace nvfuser
