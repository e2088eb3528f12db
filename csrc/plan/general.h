#pragma once

// A general kernel serves rows of many lengths. It takes its numbers of threads as arguments, and has room for the most
// steps that a thread is usually given. Each element goes to the thread that the length's own kernel would give it to,
// and threads combine in the same order, so the two kernels give the same bits.

#include "plan/workload.h"
#include "target/target.h"

namespace nvfuser {

/// Whether a general kernel can stand in for one with these choices.
bool can_be_general(const Workload& work, const Choices& choices);

/// The choices of that kernel.
Choices generalized(const Graph& graph, const Workload& work, const Target& target, Choices choices);

}  // namespace nvfuser
