#pragma once

// Which of upstream's built-in schedulers would take a fusion, judged by what the planner makes of it.

#include "compiler/pipeline.h"
#include "upstream/all_schedulers.h"

namespace nvfuser {

/// The built-in scheduler that names this kind of kernel, or None.
SchedulerType scheduler_of(const KernelKind& kind);

/// What the built-in schedulers make of one fusion and its arguments.
class Schedulers {
 public:
  /// Plans for `options.target`, or else for the GPU with this ordinal, or for Argument::kCpu an H100.
  Schedulers(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, int device);

  const std::vector<SchedulerType>& compatible() const { return compatible_; }
  /// If the scheduler cannot take the fusion, the string says why.
  std::pair<bool, std::string> can_schedule(SchedulerType type) const;
  /// Refuses a type that is not compatible.
  std::unique_ptr<HeuristicParams> propose(SchedulerType type) const;

 private:
  void classify(const Fusion& fusion);
  /// Returns why the matmul scheduler cannot take the fusion, or nothing.
  std::string_view try_matmul(const Fusion& fusion, std::span<const Argument> arguments, Options options);

  Target target_;
  Constraints constraints_;
  Partitioned partitioned_;
  /// The workload of the main kernel, if there is one.
  std::optional<Workload> work_;
  /// This is the fusion with its product generated, if the matmul scheduler takes it.
  std::optional<Partitioned> with_matmul_;
  std::string_view why_not_matmul_;
  std::vector<SchedulerType> compatible_;
  /// What the planner makes, in words.
  std::string made_;
};

}  // namespace nvfuser
