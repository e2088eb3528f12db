#include <algorithm>
#include <unordered_map>

#include "graph/rewrites.h"
#include "graph/views.h"
#include "support/arena.h"

namespace nvfuser {
namespace {

size_t hash_of(const Node& node) {
  size_t seed = hash_range(hash_range(static_cast<size_t>(node.kind), node.operands), node.shape);
  for (const IndexMap& map : node.maps()) {
    for (const Index& coordinate : map.coordinates) seed = hash_combine(seed, coordinate.hash());
  }
  if (const auto* constant = node.if_is<attributes::Constant>()) {
    if (const auto* real = std::get_if<double>(&constant->value))
      seed = hash_combine(seed, std::bit_cast<size_t>(*real));
    if (const auto* integer = std::get_if<int64_t>(&constant->value)) seed = hash_combine(seed, *integer);
  }
  return hash_combine(hash_combine(seed, reinterpret_cast<size_t>(node.op())), node.argument);
}

bool is_same_value(const Node& a, const Node& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.operands == b.operands && a.shape == b.shape &&
         a.attributes == b.attributes && a.argument == b.argument;
}

bool is_exact_widening(DataType from, DataType to) {
  return kindOf(from) == TypeKind::Floating && kindOf(to) == TypeKind::Floating && !isNarrowFloat(to) &&
         dataTypeSize(to) > dataTypeSize(from);
}

class Simplifier {
 public:
  Graph run(Graph old) && {
    std::vector<NodeId> renamed;
    graph_.nodes.reserve(old.nodes.size());
    by_hash_.reserve(old.nodes.size());
    for (Node& node : old.nodes) {
      for (NodeId& operand : node.operands) operand = renamed[operand];
      renamed.push_back(simplified(std::move(node)));
      while (std::ssize(narrow_types_) < graph_.size())
        narrow_types_.push_back(narrow_type_of(graph_.nodes[narrow_types_.size()]));
    }
    graph_.outputs = std::move(old.outputs);
    for (Output& output : graph_.outputs) {
      if (output.node) output.node = renamed[*output.node];
    }
    return std::move(graph_);
  }

 private:
  NodeId simplified(Node node) {
    if (node.elements() == 0) return shared(constant_node(node.dtype, node.shape));
    if (node.operands.empty()) return shared(std::move(node));
    const NodeId first = node.operands[0];
    const Node& operand = graph_[first];
    switch (node.kind) {
      case NodeKind::Cast:
        if (operand.dtype == node.dtype) return first;
        if (operand.kind == NodeKind::Cast && is_exact_widening(graph_[operand.operands[0]].dtype, operand.dtype)) {
          node.operands = operand.operands;
          return simplified(std::move(node));
        }
        if (operand.kind == NodeKind::Cast && graph_[operand.operands[0]].dtype == node.dtype &&
            node.dtype == DataType::Float && narrow_types_[operand.operands[0]] == operand.dtype) {
          return operand.operands[0];
        }
        // The host can round a scalar argument once, in place of every thread.
        if (operand.kind == NodeKind::Argument && operand.dtype == DataType::Double && node.dtype == DataType::Float) {
          return shared(argument_node(node.dtype, operand.argument));
        }
        return without_round_trips(shared(std::move(node)), true);
      case NodeKind::Scatter:
        if (node.operands.size() == 2 && graph_[node.operands[1]].shape == node.shape &&
            node.as<attributes::Scatter>().place == coordinates_of(node.shape)) {
          return node.operands[1];
        }
        node.operands[0] = without_round_trips(first, false);
        if (puts_back_unchanged(node)) return node.operands[0];
        break;
      case NodeKind::Placed:  // each may be returned with all of its storage
        return graph_.add(std::move(node));
      case NodeKind::View:
        if (node.maps()[0].valid.is_true() && operand.shape == node.shape &&
            node.maps()[0].coordinates == coordinates_of(node.shape)) {
          return first;
        }
        break;
      case NodeKind::Reduce:
        if (operand.elements() == node.elements()) return add_squeeze(graph_, first, node.reduction().axes);
        break;
      case NodeKind::Elementwise:
        if (node.op()->result == Result::Moved && !node.has(Trait::EndsKernel)) return first;
        if (node.has(Trait::Commutative)) std::ranges::sort(node.operands);
        break;
      default:
        break;
    }
    return shared(std::move(node));
  }

  /// Python's `x[a:b] += y` ends with such a scatter, which assigns the slice to itself.
  bool puts_back_unchanged(const Node& scatter) const {
    const auto is_own_place = [&](const Reach& reach) {
      return reach.node == scatter.operands[0] && reach.coordinates == scatter.as<attributes::Scatter>().place;
    };
    return scatter.operands.size() == 2 &&
           std::ranges::any_of(through_views(graph_, scatter.operands[1]), is_own_place);
  }

  /// Where a narrow float is widened, viewed and narrowed again, views it as it is, so that it shows whose memory a
  /// scatter could write. Elsewhere that gains nothing.
  NodeId without_round_trips(NodeId id, bool only_of_scatter) {
    const DataType dtype = graph_[id].dtype;
    std::vector<NodeId> views;
    NodeId lowest = id;
    size_t views_above = 0;
    NodeId at = id;
    for (; graph_[at].kind == NodeKind::Cast || is_plain_view(graph_[at]); at = graph_[at].operands[0]) {
      const DataType from = graph_[graph_[at].operands[0]].dtype;
      if (from != dtype && !is_exact_widening(dtype, from)) break;
      if (graph_[at].kind == NodeKind::View) {
        views.push_back(at);
      } else if (from == dtype) {
        lowest = graph_[at].operands[0];
        views_above = views.size();
      }
    }
    if (only_of_scatter && graph_[at].kind != NodeKind::Scatter) return id;
    while (views_above-- > 0) {
      Node view = graph_[views[views_above]];
      view.dtype = dtype;
      view.operands = {lowest};
      lowest = shared(std::move(view));
    }
    return lowest;
  }

  /// The 16-bit type that holds all the values of a Float node, which was widened from it and then only picked from.
  DataType narrow_type_of(const Node& node) const {
    if (node.dtype != DataType::Float) return DataType::Null;
    if (node.kind == NodeKind::Cast) {
      const DataType from = graph_[node.operands[0]].dtype;
      return from == DataType::Half || from == DataType::BFloat16 ? from : DataType::Null;
    }
    if (!node.has(Trait::Picks) && node.kind != NodeKind::View) return DataType::Null;
    const std::span<const NodeId> values = value_operands(node);
    const DataType first = narrow_types_[values[0]];
    return std::ranges::all_of(values, [&](NodeId id) { return narrow_types_[id] == first; }) ? first : DataType::Null;
  }

  NodeId shared(Node node) {
    const size_t hash = hash_of(node);
    for (auto [at, end] = by_hash_.equal_range(hash); at != end; ++at) {
      if (is_same_value(graph_[at->second], node)) return at->second;
    }
    return by_hash_.emplace(hash, graph_.add(std::move(node)))->second;
  }

  Graph graph_;
  std::vector<DataType> narrow_types_;
  Arena arena_;
  std::pmr::unordered_multimap<size_t, NodeId> by_hash_{&arena_};
};

}  // namespace

Graph remove_dead_nodes(Graph graph) {
  std::vector<bool> is_live(graph.size());
  for (const Output& output : graph.outputs) {
    if (output.node) is_live[*output.node] = true;
  }
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!is_live[id]) continue;
    for (const NodeId operand : graph[id].operands) is_live[operand] = true;
  }
  std::vector<NodeId> renamed(graph.size());
  NodeId kept = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!is_live[id]) continue;
    for (NodeId& operand : graph.nodes[id].operands) operand = renamed[operand];
    if (kept != id) graph.nodes[kept] = std::move(graph.nodes[id]);
    renamed[id] = kept++;
  }
  graph.nodes.erase(graph.nodes.begin() + kept, graph.nodes.end());
  for (Output& output : graph.outputs) {
    if (output.node) output.node = renamed[*output.node];
  }
  return graph;
}

Graph simplify(Graph graph) { return remove_dead_nodes(Simplifier().run(std::move(graph))); }

}  // namespace nvfuser
