#include "graph/graph.h"

#include <array>

#include "support/require.h"

namespace nvfuser {

bool Node::is_always_anchor() const {
  switch (kind) {
    case NodeKind::Input:
    case NodeKind::Argument:
    case NodeKind::Constant:
    case NodeKind::Position:
    case NodeKind::Elementwise:
    case NodeKind::Cast:
    case NodeKind::View:
    case NodeKind::Gather:
      return false;
    case NodeKind::Reduce:
    case NodeKind::Partial:
    case NodeKind::Scan:
    case NodeKind::Scatter:
    case NodeKind::VectorReduce:
    case NodeKind::Placed:
    case NodeKind::Product:
    case NodeKind::Matmul:
    case NodeKind::Library:
    case NodeKind::Result:
      return true;
  }
  NVF_UNREACHABLE();
}

Node argument_node(DataType dtype, int position, bool is_cpu_tensor) {
  return {.kind = NodeKind::Argument,
          .dtype = dtype,
          .attributes = attributes::Argument{is_cpu_tensor},
          .argument = position};
}

Node constant_node(DataType dtype, Shape shape, const PolymorphicValue& value, bool is_dynamic) {
  return {NodeKind::Constant, dtype, std::move(shape), {}, attributes::Constant{value, is_dynamic}};
}

Node elementwise_node(const ElementwiseOp& op, DataType dtype, Shape shape, std::vector<NodeId> operands) {
  return {NodeKind::Elementwise, dtype, std::move(shape), std::move(operands), attributes::Elementwise{&op}};
}

NodeId Graph::add(Node node) {
  nodes.push_back(std::move(node));
  return size() - 1;
}

NodeId Graph::add_copy(NodeId id, std::string_view op) {
  Node copy = elementwise_node(op_named(op), nodes[id].dtype, nodes[id].shape, {id});
  copy.tensor_name = nodes[id].tensor_name;
  return add(std::move(copy));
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
  if (node.op()) return node.op()->name;
  constexpr std::array names = {"input",         "argument", "constant", "position", "",        "cast",
                                "view",          "gather",   "reduce",   "partial",  "scan",    "scatter",
                                "vector_reduce", "placed",   "product",  "matmul",   "library", "result"};
  return names[static_cast<size_t>(node.kind)];
}

std::string Graph::to_string() const {
  std::string text;
  for (NodeId id = 0; const Node& node : nodes) {
    std::vector<std::string> parts;
    if (const auto* constant = node.if_is<attributes::Constant>()) parts.push_back(toString(constant->value));
    if (node.argument >= 0) parts.push_back(std::to_string(node.argument));
    for (const NodeId operand : node.operands) parts.push_back(fmt::format("%{}", operand));
    for (size_t i = 0; i < node.maps().size(); ++i) {
      std::vector<std::string> coordinates;
      for (const Index& coordinate : node.maps()[i].coordinates) coordinates.push_back(coordinate.to_string());
      parts[i] += fmt::format("[{}]", fmt::join(coordinates, ", "));
    }
    if (const auto* reduction = node.if_is<attributes::Reduction>())
      parts.push_back(fmt::format("{}, {}", reduction->op->name, reduction->axes));
    if (const auto* indexed = node.if_is<attributes::Indexed>()) parts.push_back(fmt::format("[{}]", indexed->axis));
    if (const auto* scatter = node.if_is<attributes::Scatter>()) {
      std::vector<std::string> place;
      for (const Index& coordinate : scatter->place) place.push_back(coordinate.to_string());
      if (scatter->extent > 0) parts.push_back(fmt::format("[{}]", scatter->axis));
      parts.push_back(
          fmt::format("{} [{}]", scatter->combiner ? scatter->combiner->name : "to", fmt::join(place, ", ")));
    }
    if (const auto* library = node.if_is<attributes::Library>()) parts.push_back(library->op->name);
    if (const auto* result = node.if_is<attributes::Result>()) parts.push_back(std::to_string(result->number));
    text += fmt::format("%{}: {}{} = {}({})\n", id++, node.dtype, node.shape, name_of(node), fmt::join(parts, ", "));
  }
  return text;
}

}  // namespace nvfuser
