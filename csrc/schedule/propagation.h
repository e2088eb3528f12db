#pragma once

// Spreading one tensor's loops and bindings over the rest of its fusion.

#include <unordered_set>

#include "ir/tensor_view.h"

namespace nvfuser {

/// Gives tensors the transforms behind the first `pos` loops of `reference`, where -1 is all of them.
class TransformPropagator {
 public:
  explicit TransformPropagator(TensorView* reference, int64_t pos = -1);

  /// `to` is a producer or a consumer of `from`, which has been transformed already.
  void propagate(TensorView* from, TensorView* to);

 private:
  /// How many of each tensor's loops follow the reference.
  std::unordered_map<const TensorView*, int64_t> positions_;
};

/// Limits a traversal to some tensors.
class SetSelector {
 public:
  explicit SetSelector(std::unordered_set<TensorView*> selected) : selected_(std::move(selected)) {}
  bool allows(TensorView* tensor) const { return selected_.count(tensor) != 0; }

 private:
  std::unordered_set<TensorView*> selected_;
};

/// Reaches each tensor by the path from `reference` that loses the fewest of its axes.
class MaxLogicalDomainInfoSpanningTree {
 public:
  explicit MaxLogicalDomainInfoSpanningTree(TensorView* reference, const SetSelector* selector = nullptr);

  void traverse(TransformPropagator* propagator) const;

 private:
  std::vector<std::pair<TensorView*, TensorView*>> edges_;
};

namespace scheduler_utils {

/// Applies the two classes above in one call. No tensors means all of them.
void transformAllLike(TensorView* reference, const std::vector<TensorView*>& selected_tvs = {}, int64_t pos = -1);

/// Binds each loop that stands for one of the first `pos` of `reference` as that one is bound. No tensors, or no
/// types, means all of them. `propagate_padding` has no effect: a block is padded wherever it needs to be.
void parallelizeAllLike(TensorView* reference, int64_t pos = -1, const std::vector<TensorView*>& selected_tvs = {},
                        const std::unordered_set<ParallelType>& selected_parallel_types = {},
                        bool propagate_padding = true);
inline void parallelizeAllLike(TensorView* reference, const std::vector<TensorView*>& selected_tvs,
                               const std::unordered_set<ParallelType>& selected_parallel_types = {},
                               bool propagate_padding = true) {
  parallelizeAllLike(reference, -1, selected_tvs, selected_parallel_types, propagate_padding);
}

/// Transforms the producers of `from`, back to those in `to`, like its first `pos` loops.
void boundedTransformBackward(TensorView* from, int64_t pos, const std::vector<TensorView*>& to,
                              bool propagate_parallel_type = false);

}  // namespace scheduler_utils
}  // namespace nvfuser
