#include "schedule/loop_labels.h"

#include <algorithm>
#include <map>

#include "schedule/axis_pairs.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using AxisSet = std::unordered_set<const IterDomain*>;

/// Each axis of `from` with its pair in `to`.
std::vector<std::pair<IterDomain*, IterDomain*>> crossings(const TensorEdge& edge, decltype(pair_loop_axes)* pair) {
  const auto [from, to] = edge;
  const bool is_forward = feeds(from, to);
  std::vector<std::pair<IterDomain*, IterDomain*>> found;
  for (const auto& [producer, consumer] : (is_forward ? pair(*from, *to) : pair(*to, *from)).same) {
    found.emplace_back(is_forward ? producer : consumer, is_forward ? consumer : producer);
  }
  return found;
}

/// What is known of the root axes that an rFactor or a reshape transforms is known of their parts, and the reverse.
void spread_through_root(const TensorView& tensor, AxisSet& known) {
  Domain transformed;
  for (const Expr* step : transformsBetween(tensor.getMaybeRootDomain(), tensor.getLogicalDomain())) {
    std::ranges::copy(as_axes(step->inputs()), std::back_inserter(transformed));
    std::ranges::copy(as_axes(step->outputs()), std::back_inserter(transformed));
  }
  if (std::ranges::any_of(transformed, [&](const IterDomain* id) { return known.contains(id); }))
    known.insert(transformed.begin(), transformed.end());
}

std::vector<TensorView*> neighbours(const TensorGraph& graph, const TensorView* tensor) {
  std::vector<TensorView*> both = graph.producers(tensor);
  std::ranges::copy(graph.consumers(tensor), std::back_inserter(both));
  return both;
}

}  // namespace

std::vector<TensorEdge> spanning_tree(const TensorGraph& graph, TensorView* reference,
                                      const std::function<bool(TensorView*)>& is_allowed) {
  AxisSet known(reference->getLogicalDomain().begin(), reference->getLogicalDomain().end());
  std::unordered_set<const TensorView*> reached;
  std::multimap<int64_t, TensorEdge, std::greater<>> frontier;
  const auto reach = [&](TensorView* tensor) {
    reached.insert(tensor);
    spread_through_root(*tensor, known);
    for (TensorView* next : neighbours(graph, tensor)) {
      if (reached.contains(next) || !is_allowed(next)) continue;
      int64_t kept = 0;
      for (const auto& [own, other] : crossings({tensor, next}, pair_logical_axes)) {
        if (known.contains(own)) kept += own->isBroadcast() || other->isBroadcast() ? 1 : 2;
      }
      frontier.emplace(kept, TensorEdge{tensor, next});
    }
  };
  std::vector<TensorEdge> edges;
  for (reach(reference); !frontier.empty();) {
    const TensorEdge best = frontier.extract(frontier.begin()).mapped();
    if (reached.contains(best.second)) continue;
    edges.push_back(best);
    for (const auto& [own, other] : crossings(best, pair_logical_axes)) {
      if (known.contains(own)) known.insert(other);
    }
    reach(best.second);
  }
  return edges;
}

std::unordered_map<const IterDomain*, int64_t> label_loops(const TensorGraph& graph, TensorView* reference) {
  std::unordered_map<const IterDomain*, int64_t> labels;
  for (int64_t position = 0; position < reference->nDims(); ++position) labels[reference->axis(position)] = position;
  // The best paths go first. The others may bring an axis that those lost.
  std::vector<TensorEdge> edges = spanning_tree(graph, reference, [](TensorView*) { return true; });
  for (TensorView* tensor : graph.tensors()) {
    for (TensorView* next : neighbours(graph, tensor)) edges.emplace_back(tensor, next);
  }
  for (size_t labelled = 0; labelled != labels.size();) {
    labelled = labels.size();
    for (const TensorEdge& edge : edges) {
      for (const auto& [own, other] : crossings(edge, pair_loop_axes)) {
        if (!labels.contains(own)) continue;
        const int64_t label = labels.at(own);
        const auto has_label = [&](const IterDomain* id) { return labels.contains(id) && labels.at(id) == label; };
        if (std::ranges::none_of(edge.second->getLoopDomain(), has_label)) labels.emplace(other, label);
      }
    }
  }
  return labels;
}

int64_t wrap_position(std::string_view op, const TensorView* tensor, int64_t position) {
  NVF_REQUIRE(tensor, "{}: expected a tensor, but got none", op);
  tensor->fusion()->requireOwned(op, tensor);
  NVF_REQUIRE(-tensor->nDims() <= position + 1 && position <= tensor->nDims(),
              "{}: position {} is out of range for the {} loops of {}", op, position, tensor->nDims(),
              tensor->toString());
  return position < 0 ? position + tensor->nDims() + 1 : position;
}

bool feeds(const TensorView* tensor, const TensorView* consumer) {
  return consumer->definition() && std::ranges::count(consumer->definition()->inputs(), tensor) != 0;
}

}  // namespace nvfuser
