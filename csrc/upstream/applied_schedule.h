#pragma once

// The schedule that a fusion carries: a built-in scheduler's parameters, or loops that were arranged by hand.

#include "compiler/options.h"
#include "ir/fusion.h"
#include "upstream/all_schedulers.h"

namespace nvfuser {

/// Records a copy of `params` in the fusion, in place of any earlier ones.
void apply_scheduler(Fusion& fusion, const HeuristicParams& params);
/// Returns null unless a scheduler was applied.
std::shared_ptr<const HeuristicParams> applied_scheduler(const Fusion& fusion);

/// How a KernelExecutor runs `fusion`: by the planner, with the edits to its parameters, if a scheduler was applied,
/// and otherwise by its own loop domains. The scheduler's `cparams` fill in what `options.compile_params` leaves alone.
Options options_as_scheduled(const Fusion& fusion, Options options);

/// The first tensor whose loops, inlining or memory were set by hand, or null.
const TensorView* first_scheduled_by_hand(const Fusion& fusion);

/// Whether a scheduler was applied, or some tensor is scheduled by hand.
bool is_scheduled(const Fusion& fusion);

}  // namespace nvfuser
