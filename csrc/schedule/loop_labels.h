#pragma once

// Following one tensor's axes through the rest of its fusion.

#include <functional>

#include "schedule/tensor_graph.h"

namespace nvfuser {

using TensorEdge = std::pair<TensorView*, TensorView*>;

/// Steps from `reference` that reach each allowed tensor once, by the path that loses the fewest of its axes.
std::vector<TensorEdge> spanning_tree(const TensorGraph& graph, TensorView* reference,
                                      const std::function<bool(TensorView*)>& is_allowed);

/// For each axis that stands for a loop of `reference`, that loop's position.
std::unordered_map<const IterDomain*, int64_t> label_loops(const TensorGraph& graph, TensorView* reference);

/// Counts a negative position among the loops of a tensor from just past the last.
int64_t wrap_position(std::string_view op, const TensorView* tensor, int64_t position);

/// Whether `tensor` is an operand of `consumer`.
bool feeds(const TensorView* tensor, const TensorView* consumer);

}  // namespace nvfuser
