#pragma once

// The compiler's stages in order, from a fusion to the text of its kernels.

#include "compiler/options.h"
#include "explain/dump.h"

namespace nvfuser {

/// The hints that one attempt passes on to the next.
struct Lessons {
  PlanHints for_all;
  std::vector<PlanHints> for_each_kernel;
};

/// The program cannot run yet: its kernels are text alone.
Program lower_fusion(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                     const Target& target, Lessons& lessons, Dump& dump);

/// The stages that the built-in schedulers look at.
struct Outline {
  Graph graph;
  Partition parts;
};
Outline outline(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                const Target& target);

/// For each kernel or library call, the names of the TensorViews that it stores. Column sums stay whole, since a cut
/// between partial totals is at no value of the fusion.
std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options);

}  // namespace nvfuser
