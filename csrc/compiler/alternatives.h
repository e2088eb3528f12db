#pragma once

// What the tuner may try in place of the planner's choices. Each alternative has a name, by which a record keeps it.

#include "compiler/pipeline.h"

namespace nvfuser {

/// Values for `Constraints::candidate`, without the planner's own. The step has constraints.
std::vector<std::string> candidate_names(const Partitioned& fusion, const Draft::Step& step, const Target& target);

/// A change of the options that may give a fusion other kernels.
struct GraphAlternative {
  std::string name;
  std::function<void(Options&)> apply;
};

/// `made` is the fusion's draft under these options.
std::vector<GraphAlternative> graph_alternatives(const Graph& bound, const Draft& made, const Options& options);

/// Steps are tuned as one if this is equal: their kernel, and the sizes of its tensors rounded up to powers of two.
/// The kernel is loaded.
std::string class_of(const Partitioned& fusion, const Draft::Step& step);

}  // namespace nvfuser
