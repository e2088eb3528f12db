#pragma once

// In a tensor whose rows follow each other without gaps, the rows of a block are one run of memory.

#include "plan/choices.h"
#include "plan/workload.h"

namespace nvfuser {

/// Whether a block that has whole rows may move its part of this load or write as one aligned run.
bool is_run(const Graph& graph, const Workload& work, const Flow& load);
bool is_run(const Graph& graph, const Workload& work, const Write& write);

/// The shared memory that a block's runs pass through.
int64_t bytes_of_runs(const Graph& graph, const Workload& work, const Choices& choices);

}  // namespace nvfuser
