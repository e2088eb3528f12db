#pragma once

// Users compile this, so it is C++17.

#include <vector>

#include "ir/fusion.h"

namespace nvfuser {

/// Which inputs each result of a fusion is a differentiable function of. Executors have no backward pass, so their
/// hosts use this to make one that would need it raise an error.
struct GradientSources {
  /// The positions of inputs, in ascending order.
  using Positions = std::vector<size_t>;
  struct Write {
    size_t input;
    Positions sources;
  };

  /// There is one for each output that is returned.
  std::vector<Positions> outputs;
  /// As in torch, these leave out what an op updates by itself, such as a running mean.
  std::vector<Write> writes;
};

GradientSources gradient_sources(const Fusion& fusion);

}  // namespace nvfuser
