#include "schedule/loop_tree.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "schedule/axis_pairs.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Tensors = std::vector<TensorView*>;

class LoopSharer {
 public:
  explicit LoopSharer(const TensorGraph& graph) : graph_(graph) {}

  LoopTree run(const std::function<int64_t(const TensorView*)>& position_of) && {
    Tensors computed = graph_.tensors();
    std::erase_if(computed, [](const TensorView* tensor) { return !tensor->definition(); });
    for (const TensorView* tensor : computed | std::views::reverse) {
      place(*tensor, graph_.consumers(tensor).empty() ? 0 : position_of(tensor));
      if (!tree_.problem.empty()) return std::move(tree_);
    }
    std::unordered_map<LoopId, LoopId> numbers;
    for (const TensorView* tensor : computed) {
      for (LoopId& loop : tree_.paths.at(tensor).loops)
        loop = numbers.emplace(leader(loop), numbers.size()).first->second;
    }
    tree_.loop_count = static_cast<LoopId>(numbers.size());
    sort(computed, 0);
    return std::move(tree_);
  }

 private:
  LoopId leader(LoopId loop) {
    while (leaders_[loop] != loop) loop = leaders_[loop] = leaders_[leaders_[loop]];
    return loop;
  }

  void place(const TensorView& tensor, int64_t position) {
    LoopPath path{.inlined_axes = position};
    for (const TensorView* consumer : position > 0 ? graph_.consumers(&tensor) : Tensors())
      join(tensor, *consumer, path);
    path.scope = path.loops.size();
    for (int64_t axis = position; axis < tensor.nDims(); ++axis) {
      path.depths.push_back(path.loops.size());
      path.loops.push_back(leaders_.emplace_back(static_cast<LoopId>(leaders_.size())));
    }
    if (!tree_.problem.empty()) return;
    const size_t reduced =
        std::ranges::find_if(tensor.getLoopDomain(), &IterDomain::isReduction) - tensor.getLoopDomain().begin();
    path.outside_reduction = reduced < path.depths.size() ? path.depths[reduced] : path.loops.size();
    tree_.paths[&tensor] = std::move(path);
  }

  /// Makes the tensor's inlined loops those of one more consumer.
  void join(const TensorView& tensor, const TensorView& consumer, LoopPath& path) {
    const std::vector<int64_t> common = common_loops(tensor, consumer);
    const LoopPath& theirs = tree_.paths.at(&consumer);
    for (int64_t axis = 0; axis < path.inlined_axes; ++axis) {
      if (axis == std::ssize(common))
        return refuse(tensor, axis, fmt::format("{} has no such loop there", consumer.toString()));
      const size_t depth = theirs.depths[common[axis]];
      if (axis == std::ssize(path.depths)) path.depths.push_back(depth);
      if (path.depths[axis] != depth) return refuse(tensor, axis, "its consumers have different loops around that one");
    }
    for (size_t depth = 0; depth <= path.depths.back(); ++depth) {
      if (depth == path.loops.size()) path.loops.push_back(theirs.loops[depth]);
      leaders_[leader(theirs.loops[depth])] = leader(path.loops[depth]);
    }
  }

  void refuse(const TensorView& tensor, int64_t axis, const std::string& reason) {
    if (tree_.problem.empty())
      tree_.problem = fmt::format("{}: axis {} cannot be inlined, since {}", tensor.toString(), axis, reason);
  }

  void refuse_loop(const TensorView& tensor, size_t depth, const TensorView& waiting) {
    const std::vector<size_t>& depths = tree_.paths.at(&tensor).depths;
    refuse(tensor, std::ranges::lower_bound(depths, depth) - depths.begin(),
           fmt::format("its loop must end before {} can start, which would be inside it", waiting.toString()));
  }

  /// Orders tensors that have their first `depth` loops in common.
  void sort(const Tensors& tensors, size_t depth) {
    std::vector<Tensors> groups;
    std::map<LoopId, size_t> by_loop;
    std::unordered_map<const TensorView*, size_t> group_of;
    for (TensorView* tensor : tensors) {
      const std::vector<LoopId>& loops = tree_.paths.at(tensor).loops;
      const size_t group =
          depth < loops.size() ? by_loop.emplace(loops[depth], groups.size()).first->second : groups.size();
      if (group == groups.size()) groups.emplace_back();
      groups[group_of[tensor] = group].push_back(tensor);
    }
    // For each group, how many reads of other groups it still waits for.
    std::vector<int64_t> waits(groups.size());
    const auto for_each_read = [&](const TensorView* tensor, const auto& visit) {
      for (const TensorView* consumer : graph_.consumers(tensor)) {
        if (group_of.contains(consumer)) visit(group_of.at(consumer), *consumer);
      }
    };
    for (const TensorView* tensor : tensors) {
      for_each_read(tensor, [&](size_t group, const TensorView& consumer) {
        if (group != group_of.at(tensor)) {
          ++waits[group];
        } else if (depth >= tree_.paths.at(tensor).outside_reduction && is_reduction(*tensor)) {
          refuse_loop(*tensor, depth, consumer);
        }
      });
    }
    std::set<size_t> ready;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (waits[group] == 0) ready.insert(group);
    }
    while (!ready.empty()) {
      const size_t next = ready.extract(ready.begin()).value();
      if (depth < tree_.paths.at(groups[next][0]).loops.size()) {
        sort(groups[next], depth + 1);
      } else {
        tree_.order.push_back(groups[next][0]);
      }
      for (const TensorView* tensor : groups[next]) {
        for_each_read(tensor, [&](size_t group, const TensorView&) {
          if (group != next && --waits[group] == 0) ready.insert(group);
        });
      }
    }
    for (size_t group = 0; group < groups.size(); ++group) {
      if (waits[group] > 0 && groups[group].size() > 1)
        refuse_loop(*groups[group].front(), depth, *groups[group].back());
    }
  }

  const TensorGraph& graph_;
  LoopTree tree_;
  /// Loops that are one lead to the same leader.
  std::vector<LoopId> leaders_;
};

}  // namespace

LoopTree share_loops(const TensorGraph& graph, const std::function<int64_t(const TensorView*)>& position_of) {
  return LoopSharer(graph).run(position_of);
}

}  // namespace nvfuser
