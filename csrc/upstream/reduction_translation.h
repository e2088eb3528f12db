#pragma once

// A reducing kernel's plan as ReductionParams, and edits to those as the planner's constraints.

#include "plan/constraints.h"
#include "plan/plan.h"
#include "upstream/all_schedulers.h"

namespace nvfuser {

/// It leaves out the launch.
std::unique_ptr<ReductionParams> reduction_params_of(SchedulerType type, const Plan& plan);

/// It is absent if nothing is edited. Refuses, by name, an edit that the planner has no choice for.
std::optional<ReductionConstraints> constraints_of(const ReductionParams& params);

}  // namespace nvfuser
