#pragma once

// The shape and index map of each op that only moves elements. Each refuses sizes that do not fit.

#include "graph/graph.h"

namespace nvfuser {

/// Refuses sizes whose count of bytes could overflow in index arithmetic.
void require_countable(std::string_view op, const Shape& shape);

NodeId add_view(Graph& graph, NodeId x, Shape shape, IndexMap map);
/// `is_new` has a flag for each axis of the result.
NodeId add_broadcast(Graph& graph, NodeId x, std::span<const int64_t> is_new);
NodeId add_expand(Graph& graph, std::string_view op, NodeId x, Shape sizes);
NodeId add_permute(Graph& graph, NodeId x, std::span<const int64_t> new2old);
NodeId add_squeeze(Graph& graph, NodeId x, std::span<const int64_t> axes);
NodeId add_reshape(Graph& graph, NodeId x, Shape sizes);
/// `bounds` holds all starts, then all ends, then all steps.
NodeId add_slice(Graph& graph, NodeId x, std::span<const int64_t> bounds, bool is_normalized);
NodeId add_select(Graph& graph, NodeId x, int64_t axis, int64_t position);
NodeId add_pad(Graph& graph, NodeId x, NodeId fill, std::span<const int64_t> widths);
NodeId add_cat(Graph& graph, std::span<const NodeId> pieces, int64_t axis);
/// `x` through `map`, and `fill` where that is not valid.
NodeId add_filled_view(Graph& graph, NodeId x, NodeId fill, const Shape& shape, IndexMap map);

/// Whether a node is a View that takes every element from its one operand.
inline bool is_plain_view(const Node& node) { return node.maps().size() == 1 && node.maps()[0].valid.is_true(); }

/// A node, and where in it the elements of some other are.
struct Reach {
  NodeId node;
  std::vector<Index> coordinates;
};

/// `x` itself, and then what each of the plain views on top of it shows. It stops where the coordinates grow too long.
std::vector<Reach> through_views(const Graph& graph, NodeId x);

}  // namespace nvfuser
