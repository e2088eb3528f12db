#pragma once

// The loops of a whole fusion, once inlining has made some of them one. No sizes are needed.

#include <functional>

#include "schedule/tensor_graph.h"

namespace nvfuser {

using LoopId = int32_t;

struct LoopPath {
  /// The loops around a tensor, outermost first. An inlined one may be inside loops for which it has no axis.
  std::vector<LoopId> loops;
  /// This gives the position in `loops` of each of its loop axes.
  std::vector<size_t> depths;
  /// How many of its axes are inlined, and how many loops that puts around its storage.
  int64_t inlined_axes = 0;
  size_t scope = 0;
  /// How many loops are outside its first reduced one.
  size_t outside_reduction = 0;
};

struct LoopTree {
  /// Every tensor but the inputs. Producers come first, and those in one loop are together.
  std::vector<TensorView*> order;
  std::unordered_map<const TensorView*, LoopPath> paths;
  LoopId loop_count = 0;
  /// Unless it is empty, it says why the loops cannot be shared so, and the other fields mean nothing.
  std::string problem;
};

LoopTree share_loops(const TensorGraph& graph, const std::function<int64_t(const TensorView*)>& position_of);

inline bool is_reduction(const TensorView& tensor) {
  return tensor.definition() && tensor.definition()->kind() == OpKind::Reduce;
}

}  // namespace nvfuser
