#include "graph/graph.h"

#include <array>

#include "support/require.h"

namespace nvfuser {

NodeId Graph::add(Node node) {
  nodes.push_back(std::move(node));
  return size() - 1;
}

NodeId Graph::add_copy(NodeId id, std::string_view op) {
  return add({.kind = NodeKind::Elementwise,
              .dtype = nodes[id].dtype,
              .shape = nodes[id].shape,
              .operands = {id},
              .op = &op_named(op),
              .tensor_name = nodes[id].tensor_name});
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const NodeId operand : node.operands) ++counts[operand];
  }
  for (const Output& output : outputs) {
    if (output.node) ++counts[*output.node];
  }
  return counts;
}

Graph transform_nodes(Graph old, const std::function<void(Graph&, NodeId, Node&)>& change) {
  Graph graph{.outputs = std::move(old.outputs)};
  std::vector<NodeId> renamed;
  graph.nodes.reserve(old.nodes.size());
  for (NodeId id = 0; Node& node : old.nodes) {
    for (NodeId& operand : node.operands) operand = renamed[operand];
    change(graph, id++, node);
    renamed.push_back(graph.add(std::move(node)));
  }
  for (Output& output : graph.outputs) {
    if (output.node) output.node = renamed[*output.node];
  }
  return graph;
}

std::string_view name_of(const Node& node) {
  if (node.kind == NodeKind::Elementwise) return node.op->name;
  constexpr std::array names = {"input",  "argument", "constant", "position", "",        "cast",    "view",
                                "gather", "reduce",   "partial",  "scan",     "scatter", "library", "result"};
  return names[static_cast<size_t>(node.kind)];
}

std::string Graph::to_string() const {
  std::string text;
  for (NodeId id = 0; const Node& node : nodes) {
    std::vector<std::string> parts;
    if (node.kind == NodeKind::Constant) parts.push_back(toString(node.value));
    if (node.argument >= 0) parts.push_back(std::to_string(node.argument));
    for (const NodeId operand : node.operands) parts.push_back(fmt::format("%{}", operand));
    for (size_t i = 0; i < node.maps.size(); ++i) {
      std::vector<std::string> coordinates;
      for (const Index& coordinate : node.maps[i].coordinates) coordinates.push_back(coordinate.to_string());
      parts[i] += fmt::format("[{}]", fmt::join(coordinates, ", "));
    }
    if (node.op && node.kind != NodeKind::Elementwise) parts.emplace_back(node.op->name);
    if (node.library) parts.push_back(node.library->name);
    if (!node.axes.empty()) parts.push_back(fmt::format("{}", node.axes));
    text += fmt::format("%{}: {}{} = {}({})\n", id++, node.dtype, node.shape, name_of(node), fmt::join(parts, ", "));
  }
  return text;
}

}  // namespace nvfuser
