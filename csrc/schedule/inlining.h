#pragma once

// Computing tensors inside the loops of their consumers, which leaves less of them to store.

#include <unordered_set>

#include "ir/tensor_view.h"

namespace nvfuser {

/// Inlines the tensors of the active fusion, or these, as far as each can be. That stops short of a tensor's own
/// reduced loops, of any that is vectorized or unrolled, and of one that must end before a consumer can start.
void inlineMost();
void inlineMost(const std::vector<TensorView*>& tvs);

/// Inlines every tensor, or those selected, in the loops that stand for the first `reference_pos` of `reference`.
void inlineAllAt(TensorView* reference, int64_t reference_pos, bool best_effort = false);
void inlineSelectedAt(const std::unordered_set<TensorView*>& selected, TensorView* reference, int64_t reference_pos,
                      bool best_effort = false);

}  // namespace nvfuser
