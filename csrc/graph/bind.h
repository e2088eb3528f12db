#pragma once

#include <unordered_set>

#include "graph/arguments.h"
#include "graph/graph.h"

namespace nvfuser {

struct BoundFusion {
  Graph graph;
  /// `node_for_each_tensor` fills this.
  std::unordered_map<const TensorView*, NodeId> tensors;
  size_t argument_count;
  /// `node_for_each_tensor` also fills this, with each size that is taken and each scalar that decides a shape.
  std::unordered_map<const Val*, PolymorphicValue> numbers;
};

/// What binding needs of a fusion whatever its arguments. It holds until the fusion changes.
struct BindingOrder {
  explicit BindingOrder(const Fusion& fusion, std::span<Val* const> also_deciding = {});

  std::vector<Expr*> exprs;
  std::unordered_set<const Val*> deciding;
};

/// Gives every extent a number, and checks everything that the definition declares or implies.
/// Of the scalar arguments it reads only those that `decides_shapes` marks. If the fusion draws from the host's
/// generator, a seed and an offset may follow the arguments; without them, they are taken to be scalars.
/// With `node_for_each_tensor`, even a tensor that changes nothing has a node to itself, as a hand schedule needs.
/// The scalars in `also_deciding` are computed as those that decide shapes are.
BoundFusion bind_arguments(const Fusion& fusion, std::span<const Argument> arguments, bool node_for_each_tensor = false,
                           std::span<Val* const> also_deciding = {});
BoundFusion bind_arguments(const Fusion& fusion, std::span<const Argument> arguments, const BindingOrder& order,
                           bool node_for_each_tensor = false);

}  // namespace nvfuser
