#pragma once

#include "runtime/options.h"
#include "runtime/program.h"

namespace nvfuser {

/// The whole compiler: from a fusion and the signature of a call to a launch plan.
Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Host& host);

/// The first attempt of `compile`, with its kernels as text alone: it cannot run, and knows of no spills.
Program draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target);

/// The built-in scheduler that names this kind of kernel, or None.
SchedulerType scheduler_of(const Workload& work);

/// The stages of `compile` that the built-in schedulers look at.
struct Outline {
  Graph graph;
  Partition parts;
};
Outline outline(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                const Target& target);
std::pair<Plan, kir::PrintedKernel> plan_kernel(const Graph& graph, Workload& work, const Target& target,
                                                const PlanHints& hints);

/// For each kernel or library call that `compile` would make, the names of the TensorViews that it stores.
std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options);

}  // namespace nvfuser
