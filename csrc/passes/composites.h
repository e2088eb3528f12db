#pragma once

// Ops that become several nodes. Each refuses sizes that do not fit.

#include "passes/graph.h"

namespace nvfuser {

NodeId add_scan(Graph& graph, const ElementwiseOp& combiner, NodeId x, int64_t axis);
NodeId add_scatter(Graph& graph, NodeId x, int64_t axis, NodeId index, NodeId source);
/// Each element depends on the seed, the offset and its row-major position alone.
NodeId add_random(Graph& graph, std::string_view distribution, DataType dtype, const Shape& shape, NodeId seed,
                  NodeId offset);

}  // namespace nvfuser
