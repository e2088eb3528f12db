#pragma once

// Telling people what a kernel holds. The words are all the compiler's own, never a user's.

#include "graph/graph.h"

namespace nvfuser {

/// A node's op as a user would call it, such as "exp" for its variant in hardware.
std::string op_name_of(const Node& node);

/// `nvfuser_`, the kind, and the few ops among `nodes` that say most.
std::string kernel_name(std::string_view kind, const Graph& graph, std::vector<NodeId> nodes);

}  // namespace nvfuser
