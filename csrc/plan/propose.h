#pragma once

#include "plan/constraints.h"
#include "plan/workload.h"
#include "target/target.h"

namespace nvfuser {

/// The heuristics' choices for a workload. It refuses constraints that cannot be honoured.
Choices propose(const Graph& graph, const Workload& work, const Target& target, const Constraints& constraints = {});

/// What a tuner would try: the proposal first, and then others that differ from it in one respect. All can run.
std::vector<Choices> candidates(const Graph& graph, const Workload& work, const Target& target,
                                Constraints constraints = {});

}  // namespace nvfuser
