#include "partition/partition.h"

#include <algorithm>
#include <map>
#include <queue>
#include <ranges>
#include <set>
#include <utility>

#include "partition/attention.h"
#include "partition/matmul_claims.h"
#include "partition/products.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// How often a map spells out the coordinate that it uses most.
int64_t mentions_in(const IndexMap& map) {
  int64_t most = 1;
  if (std::ranges::all_of(map.coordinates, &Index::is_affine)) return most;
  std::map<Symbol, int64_t> counts;
  for (const Index& coordinate : map.coordinates) {
    coordinate.for_each_symbol([&](const Atom& atom) { most = std::max(most, ++counts[atom.symbol]); });
  }
  return most;
}

/// The operations that recomputing a value takes, counted as if nothing under it were shared.
int64_t cost_of(const Node& node, const std::vector<int64_t>& costs) {
  if (node.has(Trait::EndsSearchStep)) return fitted::kLoadCost;
  // A gather or a cat asks for each operand at coordinates of its own.
  const bool shares_operands = node.kind != NodeKind::Gather && node.kind != NodeKind::View;
  int64_t cost = node.operands.empty() ? 0 : 1;
  for (auto operand = node.operands.begin(); operand != node.operands.end(); ++operand) {
    if (!shares_operands || std::find(node.operands.begin(), operand, *operand) == operand) cost += costs[*operand];
  }
  return cost;
}

/// Whether a scatter's kernel would read elements of the base that other threads of it may overwrite.
bool races_on_base(const Graph& graph, NodeId scatter, const std::vector<bool>& is_anchor) {
  const std::vector<Access> accesses = segment_of(graph, scatter, is_anchor).accesses;
  // The first access stands for the base's memory, and the last is the write.
  return std::any_of(accesses.begin() + 1, accesses.end(), [&](const Access& access) {
    return access.node == accesses.front().node && access.offset != accesses.back().offset;
  });
}

/// Has earlier kernels store the source of a scatter, and then its index, while it races.
void store_racing_operands(const Graph& graph, NodeId scatter, std::vector<bool>& is_anchor) {
  for (const NodeId operand : std::span(graph[scatter].operands).subspan(1)) {
    if (!races_on_base(graph, scatter, is_anchor)) return;
    if (graph[operand].kind != NodeKind::Input) is_anchor[operand] = true;
  }
}

/// The values that are read only through slices which hardly overlap, as by pooling. Each slice computes its own part.
std::vector<bool> read_in_slices(const Graph& graph) {
  constexpr double kMostReads = 2.5;  // windows of 3 x 3, 2 apart, read each element 2.25 times
  std::vector<int> direct_uses = graph.use_counts();
  std::vector<double> read(graph.size());
  std::vector<int64_t> largest(graph.size());
  std::vector<bool> is_sliced(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const auto elements = static_cast<double>(node.elements());
    if (direct_uses[id] > 0) {
      read[id] += elements;
      largest[id] = std::max(largest[id], node.elements());
    }
    is_sliced[id] = largest[id] < node.elements() && read[id] <= kMostReads * elements;
    if (node.maps().size() != 1) continue;
    const NodeId base = node.operands[0];
    --direct_uses[base];
    read[base] += read[id];
    largest[base] = std::max(largest[base], largest[id]);
  }
  return is_sliced;
}

}  // namespace

std::vector<bool> choose_anchors(const Graph& graph) {
  const auto only_moves = [&](NodeId id) { return graph[id].maps().size() == 1; };
  std::vector<int> uses = graph.use_counts();
  for (NodeId id = graph.size(); id-- > 0;) {
    if (only_moves(id) && uses[id] > 1) uses[graph[id].operands[0]] += uses[id] - 1;
  }
  const std::vector<bool> is_sliced = read_in_slices(graph);
  std::vector<bool> is_anchor = anchors_around_products(graph);
  for (const Output& output : graph.outputs) {
    if (output.node) is_anchor[*output.node] = true;
  }
  for (const Node& user : graph.nodes) {
    if (user.runs_last()) is_anchor[user.operands[0]] = true;
    if (user.kind != NodeKind::Library && user.kind != NodeKind::Matmul) continue;
    for (size_t i = 0; const NodeId operand : user.operands) {
      const bool is_number = user.kind == NodeKind::Library && user.passes_by_value(i++, graph[operand]);
      if (!is_number && graph[operand].argument < 0) is_anchor[operand] = true;
    }
  }
  std::vector<int64_t> costs(graph.size());
  std::vector<int64_t> mentions(graph.size(), 1);
  const auto load = [&](NodeId id) {
    costs[id] = fitted::kLoadCost;
    mentions[id] = 1;
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    // If most of a cat must be stored anyway, all of it is: its small kernels compile far sooner than one large one.
    const bool is_cut_up = node.maps().size() > 2 && cost_of(node, costs) > 2 * fitted::kMostToJoin;
    while (node.maps().size() > 2 && (is_cut_up || cost_of(node, costs) > fitted::kMostToJoin)) {
      const NodeId costliest = std::ranges::max(node.operands, {}, [&](NodeId piece) { return costs[piece]; });
      if (is_cut_up && costs[costliest] <= fitted::kMostToRepeat && cost_of(node, costs) <= fitted::kMostToJoin) break;
      is_anchor[costliest] = true;
      load(costliest);
    }
    costs[id] = cost_of(node, costs);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const int64_t own = node.maps().empty() ? 1 : mentions_in(node.maps()[i]);
      mentions[id] = std::max(mentions[id], own * mentions[node.operands[i]]);
    }
    const bool is_shared = uses[id] > 1 && !only_moves(id) && !node.shape.empty() && !is_sliced[id];
    if (node.is_always_anchor() || node.matmul_kernel >= 0 || node.has(Trait::EndsKernel) ||
        mentions[id] > fitted::kMostMentions ||
        costs[id] > (is_shared ? fitted::kMostToRepeat : fitted::kMostToInline)) {
      is_anchor[id] = true;
    }
    if (is_anchor[id] || node.kind == NodeKind::Input) load(id);
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].kind == NodeKind::Scatter) store_racing_operands(graph, id, is_anchor);
  }
  return is_anchor;
}

namespace {

class Partitioner {
 public:
  Partitioner(const Graph& graph, Claims claims)
      : graph_(graph),
        is_anchor_(std::move(claims.is_anchor)),
        claimed_(std::move(claims.segments)),
        groups_(graph.size()),
        readers_(graph.size()),
        is_added_(graph.size()) {
    for (const auto& [first, segment] : claimed_) {
      for (const Anchor& anchor : std::span(segment.anchors).subspan(1)) groups_[anchor.node].merged_into = first;
    }
  }

  Partition run() && {
    for (NodeId id = 0; id < graph_.size(); ++id) add(id);
    Partition result{.is_anchor = is_anchor_, .is_stored = stored_nodes()};
    for (const NodeId id : running_order()) result.segments.push_back(std::move(groups_[id].segment));
    return result;
  }

 private:
  /// A group is numbered by the anchor that was added last, or if it was claimed, by its first.
  struct Group {
    Segment segment;
    NodeId merged_into = -1;
    std::set<NodeId> producers;
    std::set<NodeId> consumers;
  };

  bool is_computed(NodeId id) const { return is_anchor_[id] && graph_[id].elements() > 0; }

  /// One example is a step counter, of which an optimiser has one for each parameter.
  bool updates_one_element(NodeId id) const { return graph_[id].argument >= 0 && groups_[id].segment.axes.empty(); }

  NodeId group_of(NodeId anchor) {
    NodeId root = anchor;
    while (groups_[root].merged_into >= 0) root = groups_[root].merged_into;
    while (anchor != root) anchor = std::exchange(groups_[anchor].merged_into, root);
    return root;
  }

  void link(NodeId producer, NodeId consumer) {
    if (producer == consumer) return;
    groups_[producer].consumers.insert(consumer);
    groups_[consumer].producers.insert(producer);
  }

  /// Gives an anchor its group, after all that it reads. Only a claim of several anchors reads any that come later.
  void add(NodeId id) {
    if (!is_computed(id) || is_added_[id]) return;
    is_added_[id] = true;
    if (graph_[id].kind == NodeKind::Result) {
      add(graph_[id].operands[0]);
      groups_[id].merged_into = graph_[id].operands[0];
      groups_[graph_[id].operands[0]].segment.accesses.push_back({id, {}, true});
      return;
    }
    if (groups_[id].merged_into >= 0) return add(groups_[id].merged_into);
    const auto claim = claimed_.find(id);
    Segment segment = claim != claimed_.end() ? std::move(claim->second) : segment_of(graph_, id, is_anchor_);
    for (const Access& access : segment.accesses) {
      if (!access.is_write) add(access.node);
    }
    add_group(id, std::move(segment));
    while (merge_best_neighbour(id)) {
    }
  }

  void add_group(NodeId anchor, Segment segment) {
    groups_[anchor].segment = std::move(segment);
    for (const Access& access : groups_[anchor].segment.accesses) {
      if (access.is_write) continue;
      std::vector<NodeId>& readers = readers_[access.node];
      if (readers.empty() || readers.back() != anchor) readers.push_back(anchor);
      if (is_computed(access.node)) link(group_of(access.node), anchor);
      NVF_ENSURE(!overwritten_.contains(access.node));
    }
    if (graph_[anchor].kind == NodeKind::Library) library_calls_.push_back(anchor);
    if (graph_[anchor].kind != NodeKind::Scatter) return;
    // It may write an input, which a library call that refuses its operands must find unchanged.
    for (const NodeId call : library_calls_) link(call, anchor);
    const NodeId base = graph_[anchor].operands[0];
    for (const NodeId reader : readers_[base]) link(group_of(reader), anchor);
    overwritten_.insert(base);
  }

  /// Those that share a tensor with the group, most bytes first.
  std::vector<NodeId> neighbours(NodeId id) {
    std::map<NodeId, int64_t, std::greater<>> saved;
    for (const Access& access : groups_[id].segment.accesses) {
      std::set<NodeId> sharing;
      const std::vector<NodeId>& readers = readers_[access.node];
      for (const NodeId reader : std::span(readers).last(std::min<size_t>(readers.size(), fitted::kSiblingsTried))) {
        sharing.insert(group_of(reader));
      }
      if (is_computed(access.node)) sharing.insert(group_of(access.node));
      for (const NodeId other : sharing) saved[other] += graph_[access.node].bytes();
    }
    // What follows from one kernel, such as the ends of its column sums, may at least share a launch.
    for (const NodeId producer : groups_[id].producers) {
      for (const NodeId sibling :
           groups_[producer].consumers | std::views::reverse | std::views::take(fitted::kSiblingsTried))
        saved.emplace(sibling, 0);
    }
    saved.erase(id);
    std::vector<NodeId> others;
    others.reserve(saved.size());
    for (const auto& entry : saved) others.push_back(entry.first);
    std::ranges::stable_sort(others, std::greater(), [&](NodeId other) { return saved[other]; });
    return others;
  }

  /// Whether some third group has to run after `from` and before `to`.
  bool has_detour(NodeId from, NodeId to) const {
    std::set<NodeId> seen = groups_[from].consumers;
    seen.erase(to);
    for (std::vector<NodeId> pending(seen.begin(), seen.end()); !pending.empty();) {
      const Group& group = groups_[pending.back()];
      pending.pop_back();
      if (group.consumers.contains(to)) return true;
      for (const NodeId next : group.consumers) {
        if (seen.insert(next).second) pending.push_back(next);
      }
    }
    return false;
  }

  bool merge_best_neighbour(NodeId id) {
    for (const NodeId other : neighbours(id)) {
      if (has_detour(other, id) || has_detour(id, other)) continue;
      auto merged = merge(graph_, groups_[other].segment, groups_[id].segment);
      if (std::holds_alternative<Obstacle>(merged)) continue;
      groups_[id].segment = std::get<Segment>(std::move(merged));
      const Group absorbed = std::exchange(groups_[other], {.merged_into = id});
      for (const NodeId producer : absorbed.producers) {
        groups_[producer].consumers.erase(other);
        link(producer, id);
      }
      for (const NodeId consumer : absorbed.consumers) {
        groups_[consumer].producers.erase(other);
        link(id, consumer);
      }
      return true;
    }
    return false;
  }

  std::vector<bool> stored_nodes() {
    std::vector<bool> is_stored(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      is_stored[id] = is_anchor_[id] && std::ranges::any_of(readers_[id], [&](NodeId reader) {
                        return group_of(reader) != group_of(id);
                      });
    }
    for (const Output& output : graph_.outputs) {
      if (output.node) is_stored[*output.node] = true;
    }
    return is_stored;
  }

  /// The order is as near to that of definition as dependencies allow, which keeps intermediates short-lived.
  std::vector<NodeId> running_order() {
    std::priority_queue<NodeId, std::vector<NodeId>, std::greater<>> ready;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!groups_[id].segment.anchors.empty() && groups_[id].producers.empty()) ready.push(id);
    }
    std::vector<NodeId> order;
    while (!ready.empty()) {
      const NodeId id = order.emplace_back(ready.top());
      ready.pop();
      for (const NodeId consumer : groups_[id].consumers) {
        groups_[consumer].producers.erase(id);
        if (groups_[consumer].producers.empty()) ready.push(consumer);
      }
    }
    NVF_ENSURE(std::ranges::all_of(groups_, [](const Group& group) { return group.producers.empty(); }));
    std::ranges::stable_partition(
        order, [&](NodeId id) { return !updates_one_element(id) || !groups_[id].consumers.empty(); });
    std::ranges::stable_partition(order, [&](NodeId id) { return !graph_[id].runs_last(); });
    return order;
  }

  const Graph& graph_;
  std::vector<bool> is_anchor_;
  std::map<NodeId, Segment> claimed_;
  std::vector<Group> groups_;
  std::vector<std::vector<NodeId>> readers_;
  std::vector<bool> is_added_;
  /// The bases of the scatters so far, which no later anchor reads.
  std::set<NodeId> overwritten_;
  std::vector<NodeId> library_calls_;
};

}  // namespace

Partition partition(const Graph& graph) {
  Claims claims{choose_anchors(graph)};
  claim_matmuls(graph, claims);
  claim_attention(graph, claims);
  claim_products(graph, claims);
  settle_attention(graph, claims);
  settle_matmuls(graph, claims);
  return Partitioner(graph, std::move(claims)).run();
}

}  // namespace nvfuser
