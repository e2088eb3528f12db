#pragma once

#include "plan/plan.h"

namespace nvfuser {

/// All that lowering is given of a plan and its graph, with the sizes set apart from the rest.
struct Outline {
  struct Form {
    Choices choices;
    /// Everything else, in order. Of each size it has only the place in `sizes`, which equal ones share.
    std::vector<int64_t> words;

    bool operator==(const Form&) const = default;
  };

  Form form;
  std::vector<int64_t> sizes;
  /// The nodes that the plan names, in order. The form calls them by their places here.
  std::vector<NodeId> nodes;
};

Outline outline_of(const Graph& graph, const Plan& plan);

/// Makes a graph and a plan to lower out of nothing but these. The nodes have no shapes and no strides.
std::pair<Graph, Plan> filled_in(const Outline::Form& form, std::span<const Traced> sizes);

}  // namespace nvfuser
