#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/rewrites.h"

namespace nvfuser {
namespace {

/// Renumbers the nodes so that each precedes the scatters that it does not have to wait for, as far as their depths
/// tell. Partitioning keeps the readers of a base ahead of the scatter that follows them.
Graph with_scatters_late(Graph old) {
  std::vector<int> depths;
  for (const Node& node : old.nodes) {
    int depth = 0;
    for (const NodeId operand : node.operands) depth = std::max(depth, depths[operand]);
    depths.push_back(depth + (node.kind == NodeKind::Scatter ? 1 : 0));
  }
  std::vector<NodeId> order(old.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](NodeId id) { return depths[id]; });
  Graph graph{.outputs = std::move(old.outputs)};
  std::vector<NodeId> renamed(order.size());
  for (const NodeId id : order) {
    for (NodeId& operand : old.nodes[id].operands) operand = renamed[operand];
    renamed[id] = graph.add(std::move(old.nodes[id]));
  }
  for (Output& output : graph.outputs) {
    if (output.node) output.node = renamed[*output.node];
  }
  return graph;
}

class MemoryChooser {
 public:
  explicit MemoryChooser(Graph graph)
      : graph_(std::move(graph)), is_output_(graph_.size()), overwrites_(graph_.size()), is_saved_(graph_.size()) {
    for (const Output& output : graph_.outputs) {
      if (output.node) is_output_[*output.node] = true;
    }
  }

  Graph run() && {
    for (Output& output : graph_.outputs) {
      if (output.node && output.destination) write_in_place(output);
    }
    // A chain of scatters has the layout that its last one was given.
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (graph_[id].kind != NodeKind::Scatter || overwrites_[id]) continue;
      const NodeId base = graph_[id].operands[0];
      std::vector<NodeId> saved;
      if (graph_[base].kind != NodeKind::Scatter || !may_overwrite_base(id, saved)) continue;
      take(id, saved);
      graph_.nodes[base].strides = graph_[id].strides;
    }
    return transform_nodes(std::move(graph_),
                           [&](Graph& graph, NodeId id, Node& node) { add_copies(graph, id, node); });
  }

 private:
  /// Whether the base is dead after the scatter, once the values that this adds to `saved` are stored beforehand.
  bool may_overwrite_base(NodeId scatter, std::vector<NodeId>& saved) const {
    const std::vector<NodeId>& operands = graph_[scatter].operands;
    const NodeId base = operands[0];
    if (is_output_[base] || std::ranges::count(operands, base) > 1) return false;
    // A kernel that uses one of these values would load the base to compute it.
    std::vector<bool> loads_base(graph_.size());
    loads_base[base] = true;
    int64_t bytes = 0;
    for (NodeId id = base + 1; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (id <= scatter) {
        // A library call reads past a view, even if that is also stored as an output.
        const bool is_stored =
            node.is_always_anchor() || node.has(Trait::EndsKernel) || (is_output_[id] && node.kind != NodeKind::View);
        loads_base[id] =
            !is_stored && std::ranges::any_of(node.operands, [&](NodeId operand) { return loads_base[operand]; });
        continue;
      }
      for (const NodeId operand : node.operands) {
        if (!loads_base[operand]) continue;
        bytes += graph_[operand].bytes();
        if (bytes >= graph_[base].bytes()) return false;
        saved.push_back(operand);
        loads_base[operand] = false;
      }
    }
    return true;
  }

  void take(NodeId scatter, const std::vector<NodeId>& saved) {
    overwrites_[scatter] = true;
    for (const NodeId id : saved) is_saved_[id] = true;
  }

  /// If the output is its own input after some scatters, lets those write the input.
  void write_in_place(Output& output) {
    const Destination& target = *output.destination;
    const NodeId last = graph_[*output.node].operands[0];
    if (graph_[last].kind != NodeKind::Scatter || is_output_[last] || target.sharing.size() > 1) return;
    std::vector<NodeId> chain;
    NodeId root = last;
    for (; graph_[root].kind == NodeKind::Scatter; root = graph_[root].operands[0]) chain.push_back(root);
    if (graph_[root].kind != NodeKind::Input || graph_[root].argument != target.argument) return;
    std::vector<NodeId> saved;
    if (!std::ranges::all_of(chain, [&](NodeId id) { return may_overwrite_base(id, saved); })) return;
    for (const NodeId id : chain) {
      take(id, std::exchange(saved, {}));
      graph_.nodes[id].strides = target.strides;
      graph_.nodes[id].alignment = target.alignment;
    }
    output.node = last;
    is_output_[last] = true;
  }

  void add_copies(Graph& graph, NodeId id, Node& node) const {
    const auto stored = [&](NodeId value) {
      Node copy = elementwise_node(op_named("segment_set"), node.dtype, node.shape, {value});
      copy.tensor_name = graph[value].tensor_name;
      copy.strides = node.strides;
      return copy;
    };
    if (node.kind == NodeKind::Scatter && !overwrites_[id]) node.operands[0] = graph.add(stored(node.operands[0]));
    if (is_saved_[id]) node = stored(graph.add(node));
  }

  Graph graph_;
  std::vector<bool> is_output_;
  /// The scatters that write in the memory of the base that they have now.
  std::vector<bool> overwrites_;
  /// The values that are needed after what they are computed from is overwritten.
  std::vector<bool> is_saved_;
};

}  // namespace

Graph choose_scatter_memory(Graph graph) { return MemoryChooser(with_scatters_late(std::move(graph))).run(); }

}  // namespace nvfuser
