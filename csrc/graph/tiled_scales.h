#pragma once

// Block scales in the layout that tensor cores read. Each function returns a view of a Placed node.

#include "graph/graph.h"

namespace nvfuser {

/// The view is all of the storage, as a matrix whose sides are whole tiles.
NodeId add_tiled_scales(Graph& graph, NodeId scales);
/// Each group of rows has tiles of its own. The view has the shape of `scales`, and the storage goes on beyond it.
NodeId add_tiled_scales(Graph& graph, NodeId scales, NodeId first_rows, NodeId first_padded_rows);

}  // namespace nvfuser
