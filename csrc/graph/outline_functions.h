#pragma once

#include "graph/dataflow.h"

namespace nvfuser {

/// A quick test, which spares most graphs the next.
bool may_need_outlining(const Graph& graph);

/// Makes calls of the maths functions in the kernel of these anchors, if it has so many that a copy of each in every
/// unrolled iteration would take minutes to compile. Their results keep the same bits.
void outline_functions(Graph& graph, std::span<const Anchor> anchors, const std::vector<bool>& is_anchor);

}  // namespace nvfuser
