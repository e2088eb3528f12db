#pragma once

// The nodes of reductions, scans, indexing and random numbers. Each refuses sizes that do not fit.

#include "graph/graph.h"

namespace nvfuser {

NodeId add_reduce(Graph& graph, const ReductionOp& op, NodeId x, const Shape& axes);
NodeId add_scan(Graph& graph, const ReductionOp& op, NodeId x, int64_t axis);
NodeId add_gather(Graph& graph, std::string_view op, NodeId x, int64_t axis, NodeId index);
NodeId add_scatter(Graph& graph, NodeId x, int64_t axis, NodeId index, NodeId source,
                   const ReductionOp* combiner = nullptr, bool is_reproducible = false);
/// Each element depends on the seed, the offset and its row-major position alone.
NodeId add_random(Graph& graph, std::string_view distribution, DataType dtype, const Shape& shape, NodeId seed,
                  NodeId offset);

}  // namespace nvfuser
