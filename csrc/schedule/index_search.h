#pragma once

// Checks a claim about indices by trying every value of a few counters. The simplifier cannot see through a swizzle.

#include <functional>

#include "index/index.h"

namespace nvfuser {

struct Counter {
  Symbol symbol;
  int64_t extent;
};

using Counters = std::vector<Counter>;
using Evaluator = std::function<int64_t(const Index&)>;

/// Trying more would take a noticeable time.
constexpr int64_t kMostPoints = int64_t{1} << 19;

/// Stops counting above kMostPoints.
int64_t count_points(const Counters& counters);
bool mentions_only(const Index& index, const Counters& counters);

struct SeparatedTerms {
  Index without;
  Index with;
};

/// Sorts the terms by whether they mention any of the counters.
SeparatedTerms separate_terms(const Index& index, const Counters& counters);

/// The claim may evaluate indices that mention only the counters.
bool holds_everywhere(const Counters& counters, const std::function<bool(const Evaluator&)>& claim);

}  // namespace nvfuser
