#pragma once

// The planner's plans as the built-in schedulers' parameters, and edits to those as its constraints.

#include <array>

#include "kernel/loop_ir.h"
#include "plan/constraints.h"
#include "plan/plan.h"
#include "upstream/all_schedulers.h"

namespace nvfuser {

constexpr std::array<std::pair<const char*, ParallelType>, 6> kLaunchSizes = {{{"gdimx", ParallelType::BIDx},
                                                                               {"gdimy", ParallelType::BIDy},
                                                                               {"gdimz", ParallelType::BIDz},
                                                                               {"bdimx", ParallelType::TIDx},
                                                                               {"bdimy", ParallelType::TIDy},
                                                                               {"bdimz", ParallelType::TIDz}}};

LaunchParams launch_params_of(const kir::LaunchShape& launch);

/// The parameters that describe a plan, but for its launch.
std::unique_ptr<HeuristicParams> params_of(SchedulerType type, const Graph& graph, const Plan& plan);

/// Fixes in `constraints` what the user has changed since `params` were proposed.
void add_edits(Constraints& constraints, const HeuristicParams& params);

/// Refuses an edit to a size of the launch that follows from the other parameters.
void require_derived_sizes_unchanged(const HeuristicParams& params);

/// The fields of `first`, and those of `second` where `first` has the defaults.
CompileParams merged(const CompileParams& first, const CompileParams& second);

}  // namespace nvfuser
