#pragma once

// The compiler's stages, from a fusion to the text of its kernels. Other callers than `compile` stop early.

#include "compiler/options.h"
#include "partition/bundles.h"
#include "plan/plan.h"
#include "runtime/program.h"

namespace nvfuser {

/// A fusion that is bound, rewritten and partitioned.
struct Partitioned {
  Graph graph;
  Partition parts;
  size_t argument_count = 0;
  GraphChoices choices;
};

/// The passes that come before partitioning.
Graph rewritten(Graph graph, const Options& options, const Target& target, const GraphChoices& choices);

Partitioned partition_fusion(const Fusion& fusion, std::span<const Argument> arguments, const Options& options,
                             const Target& target, const GraphChoices& choices);

/// Whether the first segment is a kernel of this form, and any others only add up its partial sums.
bool has_one_main_kernel(const Partitioned& fusion, Form form = Form::Sweeps);
/// The result is empty if that kernel is a large product's.
std::string_view why_not_one_matmul(const Partitioned& fusion);

BundleSize size_of(const Partitioned& fusion, const Bundle& segments);
Workload workload_of(const Partitioned& fusion, const Segment& segment, const Constraints& constraints = {});
Plan plan_kernel(const Graph& graph, Workload work, const Target& target, const Constraints& constraints);

/// The loop passes that come before barriers are placed, which decide the width of each access.
kir::Kernel optimize_loops(kir::Kernel kernel);

/// A program whose kernels are text, and may yet be planned again.
struct Draft {
  struct Step {
    Bundle segments;
    /// It is absent for a library call.
    std::optional<Program::Kernel> kernel;
    /// What the kernel was planned under. It is absent unless the planner made it of segments of its own.
    std::optional<Constraints> constraints;
    /// Its loop IR as CUDA, if a dump asks for that.
    std::string loop_ir;
    /// Its shared memory may be padded. A kernel that starts early after it inherits the smaller L1 and takes up to 6%
    /// longer, so this holds only for the one kernel of a fusion, which a library call usually follows.
    bool may_pad = false;
  };

  Partitioned fusion;
  std::vector<Step> steps;
};

Draft draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target);

/// Plans, lowers and prints independent segments, in as few kernels as they fit.
std::vector<Draft::Step> write_kernels(const Partitioned& fusion, const Bundle& segments, const Options& options,
                                       const Target& target, const Constraints& constraints);

/// For each kernel or library call, the names of the TensorViews that it stores. Column sums stay whole, since a cut
/// between partial sums is at no value of the fusion.
std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options);

}  // namespace nvfuser
