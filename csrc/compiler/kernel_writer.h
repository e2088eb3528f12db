#pragma once

#include "compiler/options.h"
#include "explain/dump.h"
#include "runtime/program.h"

namespace nvfuser {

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
