#include "graph/factored_view.h"

#include <algorithm>
#include <ranges>

#include "graph/views.h"

namespace nvfuser {

bool is_factored(const TensorView& tensor) {
  return std::ranges::any_of(tensor.getRootDomain(), &IterDomain::isReduction);
}

NodeId add_factored_view(Graph& graph, NodeId x, NodeId fill, const TensorView& partial) {
  const Domain& root = partial.getRootDomain();
  const Domain& logical = partial.getLogicalDomain();
  const std::vector<Expr*> steps = transformsBetween(root, logical);

  std::unordered_map<const Val*, Number> extents;
  for (size_t i = 0; i < root.size(); ++i) extents[root[i]] = Number::dynamic(graph[x].shape[i]);
  for (const Expr* step : steps) {
    const Number first = extents.at(step->input(0));
    if (step->kind() == OpKind::Merge) {
      extents[step->output(0)] = first * extents.at(step->input(1));
    } else {
      const int64_t factor = step->attribute(0);
      const size_t sized = step->attribute(1);
      extents[step->output(sized)] = factor;
      extents[step->output(1 - sized)] = Number::dynamic(ceil_div(first.value, factor));
    }
  }
  Shape shape;
  for (const IterDomain* id : logical) shape.push_back(extents.at(id).value);
  if (graph[x].elements() == 0) return add_filled_view(graph, x, fill, shape, {});

  std::unordered_map<const Val*, Index> point;
  for (size_t i = 0; const Index& coordinate : coordinates_of(shape)) point[logical[i++]] = coordinate;
  IndexMap map;
  for (const Expr* step : steps | std::views::reverse) {
    const Index first = point.at(step->output(0));
    if (step->kind() == OpKind::Merge) {
      point[step->input(0)] = first / extents.at(step->input(1));
      point[step->input(1)] = first % extents.at(step->input(1));
    } else {
      const Index whole = first * extents.at(step->output(1)) + point.at(step->output(1));
      map.valid &= Condition::below(whole, extents.at(step->input(0)));
      point[step->input(0)] = whole;
    }
  }
  for (const IterDomain* id : root) map.coordinates.push_back(point.at(id));
  return add_filled_view(graph, x, fill, shape, map);
}

}  // namespace nvfuser
