#include "schedule/inlining.h"

#include <algorithm>
#include <ranges>

#include "ir/fusion_guard.h"
#include "schedule/axis_pairs.h"
#include "schedule/loop_labels.h"
#include "schedule/loop_tree.h"
#include "schedule/propagation.h"
#include "support/require.h"

namespace nvfuser {

/// Raises inline positions. The tensors change only once all of them are known to be possible.
class Inliner {
 public:
  Inliner(const TensorGraph& graph, bool best_effort) : graph_(graph), best_effort_(best_effort) {}

  /// Consumers go first, since a tensor's loops are theirs.
  void run(const std::function<int64_t(TensorView*)>& wanted_for) && {
    for (TensorView* tensor : graph_.tensors() | std::views::reverse) {
      if (tensor->definition() && !graph_.consumers(tensor).empty()) raise(*tensor, wanted_for(tensor));
    }
    for (TensorView* tensor : graph_.tensors()) tensor->compute_at_ = position_of(tensor);
  }

 private:
  int64_t position_of(const TensorView* tensor) const {
    const auto found = raised_.find(tensor);
    return found == raised_.end() ? tensor->compute_at_ : found->second;
  }

  void raise(const TensorView& tensor, int64_t wanted) {
    const int64_t before = position_of(&tensor);
    for (int64_t position = wanted; position > before; --position) {
      raised_[&tensor] = position;
      const std::string problem = problem_at(tensor, position);
      if (problem.empty()) return;
      NVF_REQUIRE(best_effort_, "inlineAt: {}", problem);
      raised_.erase(&tensor);
    }
  }

  /// Sharing an unrolled loop would undo its point, which is that the loads of all its iterations go first.
  const char* stops_inlining(const IterDomain* id) const {
    const ParallelType type = id->getParallelType();
    if (type == ParallelType::Vectorize) return "vectorized";
    if (type == ParallelType::Bulk || type == ParallelType::Mma) return "covered by one instruction there";
    return best_effort_ && type == ParallelType::Unroll ? "unrolled" : nullptr;
  }

  std::string problem_at(const TensorView& tensor, int64_t position) const {
    const auto problem = [&](int64_t axis, std::string_view reason) {
      return fmt::format("{}: axis {} cannot be inlined, since {}", tensor.toString(), axis, reason);
    };
    for (int64_t axis = 0; axis < position; ++axis) {
      if (tensor.axis(axis)->isReduction()) return problem(axis, "it is reduced");
      if (const char* how = stops_inlining(tensor.axis(axis))) return problem(axis, fmt::format("it is {}", how));
    }
    for (const TensorView* consumer : graph_.consumers(&tensor)) {
      const std::vector<int64_t> common = common_loops(tensor, *consumer);
      if (std::ssize(common) < position)
        return problem(std::ssize(common), fmt::format("{} has no such loop there", consumer->toString()));
      for (int64_t axis = 0; axis <= common[position - 1]; ++axis) {
        if (const char* how = stops_inlining(consumer->axis(axis)))
          return problem(position - 1, fmt::format("{} is {}", consumer->toString(), how));
      }
    }
    // Joining one consumer, with nothing else in tow, cannot tangle the loops.
    const auto is_inlined = [&](const TensorView* producer) { return position_of(producer) > 0; };
    if (graph_.consumers(&tensor).size() == 1 && std::ranges::none_of(graph_.producers(&tensor), is_inlined)) return "";
    return share_loops(graph_, [&](const TensorView* each) { return position_of(each); }).problem;
  }

  const TensorGraph& graph_;
  bool best_effort_;
  std::unordered_map<const TensorView*, int64_t> raised_;
};

namespace {

/// `first`, and the tensors that it reaches going one way.
std::unordered_set<TensorView*> reached_from(const TensorGraph& graph, TensorView* first,
                                             decltype(&TensorGraph::consumers) next) {
  std::unordered_set<TensorView*> reached = {first};
  for (std::vector pending = {first}; !pending.empty();) {
    const TensorView* tensor = pending.back();
    pending.pop_back();
    for (TensorView* other : (graph.*next)(tensor)) {
      if (reached.insert(other).second) pending.push_back(other);
    }
  }
  return reached;
}

}  // namespace

void TensorView::inlineAt(int64_t pos, bool best_effort) {
  pos = wrap_position("inlineAt", this, pos);
  const TensorGraph graph(*fusion(), this);
  Inliner(graph, best_effort).run([&](const TensorView* tensor) { return tensor == this ? pos : 0; });
}

TensorView* TensorView::computeAt(TensorView* consumer, int64_t position) {
  fusion()->requireOwned("computeAt", this);
  fusion()->requireOwned("computeAt", consumer);
  position = wrap_position("computeAt", consumer, position);
  const TensorGraph graph(*fusion(), consumer);
  const auto before = reached_from(graph, consumer, &TensorGraph::producers);
  NVF_REQUIRE(consumer != this && before.contains(this), "computeAt: {} is not computed from {}", consumer->toString(),
              toString());
  // Their other consumers will share the loops too, but those that follow `consumer` need not.
  const auto after = reached_from(graph, consumer, &TensorGraph::consumers);
  std::vector<TensorView*> sharing = {consumer};
  std::unordered_set<TensorView*> between;
  for (TensorView* tensor : reached_from(graph, this, &TensorGraph::consumers)) {
    if (after.contains(tensor)) continue;
    sharing.push_back(tensor);
    if (before.contains(tensor)) between.insert(tensor);
  }
  scheduler_utils::transformAllLike(consumer, sharing, position);
  // A branch that stayed outside the loops would have to end before the rest of them could start.
  std::unordered_set<TensorView*> branches(sharing.begin() + 1, sharing.end());
  inlineSelectedAt(branches, consumer, position, /*best_effort=*/true);
  inlineSelectedAt(between, consumer, position);
  return this;
}

void inlineMost() {
  const TensorGraph graph(IrBuilder::activeFusion());
  Inliner(graph, true).run(&TensorView::nDims);
}

void inlineMost(const std::vector<TensorView*>& tvs) {
  if (tvs.empty()) return;
  NVF_REQUIRE(tvs[0], "inlineMost: expected a tensor, but got none");
  for (const TensorView* tensor : tvs) tvs[0]->fusion()->requireOwned("inlineMost", tensor);
  const TensorGraph graph(*tvs[0]->fusion());
  Inliner(graph, true).run([&](const TensorView* tensor) {
    return std::ranges::count(tvs, tensor) ? tensor->nDims() : 0;
  });
}

void inlineAllAt(TensorView* reference, int64_t reference_pos, bool best_effort) {
  wrap_position("inlineAllAt", reference, reference_pos);
  const std::vector<TensorView*> all = TensorGraph(*reference->fusion(), reference).tensors();
  inlineSelectedAt({all.begin(), all.end()}, reference, reference_pos, best_effort);
}

void inlineSelectedAt(const std::unordered_set<TensorView*>& selected, TensorView* reference, int64_t reference_pos,
                      bool best_effort) {
  reference_pos = wrap_position("inlineSelectedAt", reference, reference_pos);
  for (const TensorView* tensor : selected) reference->fusion()->requireOwned("inlineSelectedAt", tensor);
  const TensorGraph graph(*reference->fusion(), reference);
  const auto labels = label_loops(graph, reference);
  Inliner(graph, best_effort).run([&](TensorView* tensor) {
    int64_t position = 0;
    for (int64_t last = -1; selected.contains(tensor) && position < tensor->nDims(); ++position) {
      const auto label = labels.find(tensor->axis(position));
      if (label == labels.end() || label->second <= last || label->second >= reference_pos) break;
      last = label->second;
    }
    return position;
  });
}

}  // namespace nvfuser
