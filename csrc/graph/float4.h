#pragma once

// Within a graph each Float4 is an element of its own. Memory that the host sees holds them in pairs along one axis.

#include "graph/graph.h"

namespace nvfuser {

/// The elements of a node of pairs.
NodeId add_unpacked(Graph& graph, NodeId pairs, int64_t axis);
/// The reverse, which is a view if `x` views whole pairs. It refuses an odd size in the name of `what`.
NodeId add_packed(Graph& graph, std::string_view what, NodeId x, int64_t axis);

}  // namespace nvfuser
