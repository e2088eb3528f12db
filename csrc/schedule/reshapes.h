#pragma once

// Following loops through a reshape where its root domain's transforms do not lead: it has none if a size is unknown,
// and its operand's loops may have gone another way. The two sides still have the same elements in the same order.

#include <functional>
#include <map>

#include "schedule/axis_pairs.h"

namespace nvfuser {

/// The operand or the result of a reshape.
class ReshapeSide {
 public:
  /// How many axes lie before a run of them, and how many after.
  using Run = std::pair<size_t, size_t>;

  /// The operand's side and the result's. There are none unless `consumer` is a reshape that changes some axes.
  static std::optional<std::pair<ReshapeSide, ReshapeSide>> of(const TensorView& producer, const TensorView& consumer);

  Run changed() const { return changed_; }
  Domain axes(Run run) const;
  /// The axes that `steps` make by merging, in order, a run that includes all the changed ones.
  std::map<Run, IterDomain*> flattenings(const std::vector<Expr*>& steps) const;
  /// Cuts an axis that stands for all the changed ones into one for each, by calls of `split`. It returns nothing if
  /// that gives nothing, or if several of their extents are unknown.
  Domain cut(IterDomain* flat, const std::function<Domain(const Expr& like, IterDomain* axis)>& split) const;

 private:
  ReshapeSide(Domain dims, Run changed) : dims_(std::move(dims)), changed_(std::move(changed)) {}

  Domain dims_;
  Run changed_;
};

/// The axes that these steps of a reshape's operand and result make, and that count the same elements.
std::vector<AxisPairs::Pair> pair_across_reshape(const TensorView& producer, const std::vector<Expr*>& producer_steps,
                                                 const TensorView& consumer, const std::vector<Expr*>& consumer_steps);

}  // namespace nvfuser
