#pragma once

// A fusion's matrix products fall into classes of equal sizes, which are numbered as they first appear.

#include <map>

#include "graph/graph.h"
#include "plan/constraints.h"

namespace nvfuser {

size_t count_product_classes(const Graph& graph);

/// The calls for which the choices have a policy of their own.
using ProductRoutes = std::map<const LibraryOp*, MatmulPolicy>;
ProductRoutes routes_of(const Graph& graph, const GraphChoices& choices);

inline MatmulPolicy policy_of(const LibraryOp& call, const ProductRoutes& routes, MatmulPolicy otherwise) {
  const auto found = routes.find(&call);
  return found == routes.end() ? otherwise : found->second;
}

}  // namespace nvfuser
