#pragma once

// Library calls as Matmul nodes, whose matrices TMA can read. All of this expects `view_around_library_calls`.

#include "graph/graph.h"

namespace nvfuser {

/// The node that could take the place of a call's Result, or why there is none.
std::variant<Node, std::string_view> as_matmul(const Graph& graph, NodeId result);

/// Products that are only added up, which one set of accumulators can take in turn.
struct SumOfProducts {
  /// The node that has the sum, and what could compute it.
  NodeId total;
  Node matmul;
  /// The first of its products' Results.
  NodeId first;
};

/// The largest such sum that this Result is in.
std::optional<SumOfProducts> sum_of_products(const Graph& graph, NodeId result);

/// Whether two Matmuls differ only in their second matrix and their bias, so that they can lie side by side in a tile.
bool share_first_matrix(const Node& first, const Node& second);

}  // namespace nvfuser
