#pragma once

#include "graph/graph.h"

namespace nvfuser {

/// Cuts each reduction that follows from a matmul's kernel in two: a Partial that one tile can give, and a Reduce of
/// those. With `picks`, a gather of one column in each row becomes such a reduction too. Leaves dead nodes.
Graph with_matmul_partials(const Graph& graph, int32_t kernel, bool picks);

}  // namespace nvfuser
