#pragma once

// Between the planner and the built-in schedulers: its plans as their parameters, and their parameters as its
// constraints.

#include "compiler/pipeline.h"
#include "upstream/all_schedulers.h"

namespace nvfuser {

constexpr std::array<std::pair<const char*, ParallelType>, 6> kLaunchSizes = {{{"gdimx", ParallelType::BIDx},
                                                                               {"gdimy", ParallelType::BIDy},
                                                                               {"gdimz", ParallelType::BIDz},
                                                                               {"bdimx", ParallelType::TIDx},
                                                                               {"bdimy", ParallelType::TIDy},
                                                                               {"bdimz", ParallelType::TIDz}}};

/// The built-in scheduler that names this kind of kernel, or None.
SchedulerType scheduler_of(const KernelKind& kind);

/// What the built-in schedulers make of one fusion and its arguments.
class Schedulers {
 public:
  /// Plans for `options.target`, or else for the GPU with this ordinal, or for Argument::kCpu an H100.
  Schedulers(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, int device);

  const std::vector<SchedulerType>& compatible() const { return compatible_; }
  /// If it cannot, the second says why.
  std::pair<bool, std::string> can_schedule(SchedulerType type) const;
  /// Refuses a type that is not compatible.
  std::unique_ptr<HeuristicParams> propose(SchedulerType type) const;

 private:
  void classify(const Fusion& fusion);

  Target target_;
  Constraints constraints_;
  Partitioned partitioned_;
  /// The workload of the main kernel, if there is one.
  std::optional<Workload> work_;
  std::vector<SchedulerType> compatible_;
  /// What the planner makes, in words.
  std::string made_;
};

/// Records a copy of `params` in the fusion, in place of any earlier ones.
void apply_scheduler(Fusion& fusion, const HeuristicParams& params);
/// Null unless a scheduler was applied.
std::shared_ptr<const HeuristicParams> applied_scheduler(const Fusion& fusion);

/// How a KernelExecutor runs `fusion`: by the planner, with the edits to its parameters, if a scheduler was applied,
/// and otherwise by its own loop domains. The scheduler's `cparams` fill in what `options.compile_params` leaves alone.
Options options_as_scheduled(const Fusion& fusion, Options options);

/// Refuses, naming it, a size in `constraints` that the kernel of `program` is not launched with. The `lparams` of the
/// fusion's own scheduler always pass: they are part of its parameters, and follow the edits to the rest.
void check_launch(const Fusion& fusion, const Program& program, const LaunchParams& constraints);

/// Whether a scheduler was applied, or some tensor's loops, inlining or memory were set by hand.
bool is_scheduled(const Fusion& fusion);

}  // namespace nvfuser
