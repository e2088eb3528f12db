#pragma once

#include "runtime/dump.h"
#include "runtime/program.h"

namespace nvfuser {

/// The built-in scheduler that names this kind of kernel, or None.
SchedulerType scheduler_of(const Workload& work);

/// Turns the pieces of one graph into CUDA.
struct KernelWriter {
  const Graph& graph;
  const Target& target;
  const CompileParams& params;
  Dump& dump;

  /// Runs the loop passes, and prints.
  kir::PrintedKernel printed(kir::Kernel kernel) const;
  /// Plans, lowers and prints, again with smaller blocks until the kernel fits the target.
  std::pair<Plan, kir::PrintedKernel> fitted(Workload& work, const PlanHints& hints) const;
  Program::Kernel planned(Workload work, const PlanHints& hints) const;
};

}  // namespace nvfuser
