#pragma once

#include "graph/graph.h"

namespace nvfuser {

/// Turns a matrix product that is spelt as a sum of a `mul` of broadcast 16-bit operands into a call of `matmul`. That
/// rounds to the operands' type, so only a sum that is cast to it qualifies. Expects `simplify`, and leaves dead nodes.
Graph call_summed_products(Graph graph);

}  // namespace nvfuser
