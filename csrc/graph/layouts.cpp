#include <unordered_map>

#include "graph/rewrites.h"

namespace nvfuser {
namespace {

int64_t distinct_elements(const Shape& shape, const Shape& strides) {
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) count *= strides[axis] == 0 ? 1 : shape[axis];
  return count;
}

/// Strides that say how a node's elements follow those of its inputs, with 0 where it only repeats.
Shape inherited_strides(const Graph& graph, const Node& node, const std::vector<Shape>& inherited) {
  switch (node.kind) {
    case NodeKind::Input:
      return node.strides;
    case NodeKind::Elementwise:
    case NodeKind::Cast: {
      Shape widest(node.shape.size());
      for (const NodeId operand : node.operands) {
        const Shape& own = inherited[operand];
        if (!own.empty() && distinct_elements(node.shape, own) > distinct_elements(node.shape, widest)) widest = own;
      }
      return widest;
    }
    case NodeKind::View:
      return strides_of(offset_of(node.maps()[0].coordinates, inherited[node.operands[0]]), node.shape)
          .value_or(row_major_strides(node.shape));
    case NodeKind::Reduce:
    case NodeKind::VectorReduce:
      return without_axes(inherited[node.operands[0]], node.reduction().axes);
    case NodeKind::Scan:
    case NodeKind::Scatter:
      return inherited[node.operands[0]];
    case NodeKind::Result: {
      const int64_t like = node.as<attributes::Result>().like;
      const Shape& model = inherited[like < 0 ? node.operands[0] : graph[node.operands[0]].operands[like]];
      return model.size() == node.shape.size() ? model : row_major_strides(node.shape);
    }
    case NodeKind::Constant:
      return Shape(node.shape.size());
    default:
      return row_major_strides(node.shape);
  }
}

void separate_outputs(Graph& graph) {
  std::unordered_map<int, NodeId> by_identity;
  std::vector<bool> is_claimed(graph.size());
  for (Output& output : graph.outputs) {
    if (!output.node) continue;
    const auto [entry, is_first] = by_identity.emplace(output.identity, *output.node);
    if (is_first) {
      const Node& node = graph[*output.node];
      if (is_claimed[*output.node] || node.operands.empty() || output.destination ||
          (node.kind == NodeKind::Result && output.memory_order)) {
        entry->second = graph.add_copy(*output.node);
      } else {
        is_claimed[*output.node] = true;
      }
    }
    output.node = entry->second;
  }
}

}  // namespace

Graph choose_layouts(Graph graph) {
  separate_outputs(graph);
  std::vector<Shape> inherited;
  for (Node& node : graph.nodes) {
    inherited.push_back(inherited_strides(graph, node, inherited));
    if (node.kind == NodeKind::Input) continue;
    node.strides = dense_strides_like(node.shape, inherited.back());
  }
  for (const Output& output : graph.outputs) {
    if (!output.node) continue;
    Node& node = graph.nodes[*output.node];
    if (output.memory_order) node.strides = dense_strides(output.shape, *output.memory_order);
    if (output.destination) {
      node.argument = output.destination->argument;
      node.strides = output.destination->strides;
      node.alignment = output.destination->alignment;
    }
  }
  return graph;
}

}  // namespace nvfuser
