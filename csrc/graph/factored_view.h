#pragma once

#include "graph/graph.h"
#include "ir/tensor_view.h"

namespace nvfuser {

/// Whether it is the partial result that rFactor made. No other root domain has a reduced axis.
bool is_factored(const TensorView& tensor);

/// The operand of a reduction that rFactor made, split and merged from the root axes of `partial` into its logical
/// ones. `fill` is what an uneven split adds.
NodeId add_factored_view(Graph& graph, NodeId x, NodeId fill, const TensorView& partial);

}  // namespace nvfuser
