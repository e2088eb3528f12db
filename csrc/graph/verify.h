#pragma once

#include "graph/graph.h"

namespace nvfuser {

/// Throws InternalError unless operands precede their users, and each node's shape and type fit its operands'.
void verify(const Graph& graph);

}  // namespace nvfuser
