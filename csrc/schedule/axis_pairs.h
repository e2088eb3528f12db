#pragma once

// Which axes of a producer are which axes of its consumer.

#include <unordered_set>

#include "ir/tensor_view.h"

namespace nvfuser {

struct AxisPairs {
  struct Pair {
    IterDomain* producer;
    IterDomain* consumer;

    friend bool operator==(const Pair&, const Pair&) = default;
  };

  /// Axes that count together, or of which the producer's is stretched. An axis that a slice, a pad, a cat, a gather
  /// or a reshape of run-time sizes changes has no pair.
  std::vector<Pair> same;
  /// Axes that the other tensor lacks: those along which the consumer repeats the producer, and those it squeezes.
  std::unordered_set<const IterDomain*> unshared;

  bool are_paired(IterDomain* producer, IterDomain* consumer) const;
};

/// The axes along which a tensor's op is evaluated. A view takes its own coordinates, and only rFactor its root's.
const Domain& evaluated_domain(const TensorView& tensor);

/// Pairs each of the producer's axes with one of the root domain of a reshape, permute, slice or pad. For any other
/// consumer it returns nothing.
std::vector<AxisPairs::Pair> pair_with_root(const TensorView& producer, const TensorView& consumer);

/// Pairs the producer's logical axes with those of the consumer's root axes that lead on to its loops.
AxisPairs pair_logical_axes(const TensorView& producer, const TensorView& consumer);

/// Goes on to the loop domains, through the transforms that both have. Merging with an unshared axis leaves an axis
/// paired, so it may have several pairs, of which the first is exact.
AxisPairs pair_loop_axes(const TensorView& producer, const TensorView& consumer);

/// Pairs the consumer's evaluated domain with axes of the producer: its logical ones, or for a reshape those on the way
/// to its loops. An axis of the consumer has at most one pair.
std::vector<AxisPairs::Pair> pair_evaluated_axes(const TensorView& producer, const TensorView& consumer);

/// For each of the producer's first loops, as far as the two agree, its position among the consumer's.
std::vector<int64_t> common_loops(const TensorView& producer, const TensorView& consumer);

bool are_alike(const Expr& transform, const Expr& other);
Domain as_axes(const std::vector<Val*>& vals);

}  // namespace nvfuser
