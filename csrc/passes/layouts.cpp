#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "passes/rewrites.h"

namespace nvfuser {
namespace {

std::optional<Shape> strides_of(const Index& offset, const Shape& shape) {
  if (!offset.is_affine()) return std::nullopt;
  Shape strides;
  for (size_t axis = 0; axis < shape.size(); ++axis) strides.push_back(offset.scale_of(coordinate_name(axis)));
  return strides;
}

std::optional<Window> window_of(const Graph& graph, NodeId output) {
  std::vector<const IndexMap*> chain;
  NodeId id = output;
  for (; graph[id].kind == NodeKind::View && graph[id].maps.size() == 1; id = graph[id].operands[0]) {
    chain.push_back(graph[id].maps.data());
  }
  const Node& input = graph[id];
  if (input.kind != NodeKind::Input) return std::nullopt;
  if (chain.empty()) return Window{input.argument, input.strides, 0, true};
  if (graph[output].elements() == 0) return std::nullopt;

  Index offset = offset_of(coordinates_of(input.shape), input.strides);
  for (const IndexMap* map : chain | std::views::reverse) offset = offset.substitute(at_coordinates(map->coordinates));
  const Shape& shape = graph[output].shape;
  std::optional<Shape> strides = strides_of(offset, shape);
  if (!strides) return std::nullopt;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) (*strides)[axis] = axis + 1 < shape.size() ? (*strides)[axis + 1] * shape[axis + 1] : 1;
  }
  return Window{input.argument, *strides, offset.constant().value, false};
}

int64_t distinct_elements(const Shape& shape, const Shape& strides) {
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) count *= strides[axis] == 0 ? 1 : shape[axis];
  return count;
}

/// Strides that say how a node's elements follow those of its inputs, with 0 where it only repeats.
Shape inherited_strides(const Node& node, const std::vector<Shape>& inherited) {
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
      return strides_of(offset_of(node.maps[0].coordinates, inherited[node.operands[0]]), node.shape)
          .value_or(row_major_strides(node.shape));
    case NodeKind::Reduce: {
      Shape kept = inherited[node.operands[0]];
      for (const int64_t axis : node.axes | std::views::reverse) kept.erase(kept.begin() + axis);
      return kept;
    }
    case NodeKind::Constant:
      return Shape(node.shape.size());
    default:
      return row_major_strides(node.shape);
  }
}

/// Axes that have no say keep their logical place.
std::vector<int64_t> memory_order(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  const auto has_say = [&](int64_t axis) { return shape[axis] > 1 && strides[axis] != 0; };
  std::vector<int64_t> sorted;
  std::ranges::copy_if(order, std::back_inserter(sorted), has_say);
  std::ranges::stable_sort(sorted, std::greater(), [&](int64_t axis) { return strides[axis]; });
  for (size_t next = 0; int64_t& axis : order) {
    if (has_say(axis)) axis = sorted[next++];
  }
  return order;
}

void separate_outputs(Graph& graph) {
  std::unordered_map<int, NodeId> by_identity;
  std::vector<bool> is_claimed(graph.size());
  for (Output& output : graph.outputs) {
    if (!output.node) continue;
    const auto [entry, is_first] = by_identity.emplace(output.identity, *output.node);
    if (is_first) {
      const bool is_taken = is_claimed[*output.node] || graph[*output.node].operands.empty();
      is_claimed[*output.node] = true;
      if (is_taken) entry->second = graph.add_copy(*output.node);
    }
    output.node = entry->second;
  }
}

}  // namespace

Graph return_views(Graph graph) {
  for (Output& output : graph.outputs) {
    if (output.node && !output.memory_order) output.window = window_of(graph, *output.node);
    if (output.window) output.node.reset();
  }
  return graph;
}

Graph choose_layouts(Graph graph) {
  separate_outputs(graph);
  std::vector<Shape> inherited;
  for (Node& node : graph.nodes) {
    inherited.push_back(inherited_strides(node, inherited));
    if (node.kind == NodeKind::Input) continue;
    node.strides = dense_strides(node.shape, memory_order(node.shape, inherited.back()));
  }
  for (const Output& output : graph.outputs) {
    if (output.node && output.memory_order) {
      graph.nodes[*output.node].strides = dense_strides(output.shape, *output.memory_order);
    }
  }
  return graph;
}

}  // namespace nvfuser
