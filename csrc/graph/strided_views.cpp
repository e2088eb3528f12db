#include <algorithm>
#include <map>
#include <ranges>

#include "graph/rewrites.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

struct Viewed {
  NodeId base;
  StridedView view;
};

/// The first node under `id` that is not a view, if strides and an offset can do the work of those views.
std::optional<Viewed> as_strided_view(const Graph& graph, NodeId id) {
  std::vector<const IndexMap*> chain;
  NodeId base = id;
  for (; graph[base].maps().size() == 1; base = graph[base].operands[0]) {
    chain.push_back(graph[base].maps().data());
  }
  const Shape& shape = graph[id].shape;
  if (chain.empty()) return Viewed{base, {shape, graph[id].strides, 0, true}};
  if (product(shape) == 0 || graph[base].shape.size() != graph[base].strides.size()) return std::nullopt;
  if (graph[base].kind == NodeKind::Argument) return std::nullopt;  // it is not in device memory

  Index offset = offset_of(coordinates_of(graph[base].shape), graph[base].strides);
  for (const IndexMap* map : chain | std::views::reverse) {
    offset = offset.substitute(at_coordinates(map->coordinates));
    int64_t mentions = 0;
    offset.for_each_symbol([&](const Atom&) { ++mentions; });
    if (mentions > fitted::kMostMentions) return std::nullopt;
  }
  std::optional<Shape> strides = strides_of(offset, shape);
  if (!strides) return std::nullopt;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) (*strides)[axis] = axis + 1 < shape.size() ? (*strides)[axis + 1] * shape[axis + 1] : 1;
  }
  return Viewed{base, {shape, *strides, offset.constant().value, false}};
}

bool is_overwritten(const Graph& graph, int argument) {
  return std::ranges::any_of(graph.outputs, [&](const Output& output) {
    return output.destination && std::ranges::count(output.destination->sharing, argument) != 0;
  });
}

bool may_be_strided_view(const Output& output) { return output.node && !output.memory_order && !output.destination; }

}  // namespace

Graph return_views(Graph graph) {
  for (Output& output : graph.outputs) {
    const std::optional<Viewed> viewed =
        may_be_strided_view(output) ? as_strided_view(graph, *output.node) : std::nullopt;
    if (!viewed) continue;
    const Node& base = graph[viewed->base];
    const auto* scalar = base.if_is<attributes::Argument>();
    const bool is_tensor_argument = base.kind == NodeKind::Input || (scalar && scalar->is_cpu_tensor);
    if (!is_tensor_argument || is_overwritten(graph, base.argument)) continue;
    output.view = viewed->view;
    output.argument = base.argument;
    output.node.reset();
  }
  return graph;
}

Graph view_around_library_calls(Graph graph) {
  for (Node& call : graph.nodes) {
    if (call.kind != NodeKind::Library) continue;
    for (NodeId& operand : call.operands) {
      const Viewed viewed = as_strided_view(graph, operand).value_or(Viewed{operand, {.is_whole = true}});
      operand = viewed.base;
      call.as<attributes::Library>().views.push_back(viewed.view);
    }
  }
  std::map<NodeId, int> owners;
  for (Output& output : graph.outputs) {
    const std::optional<Viewed> viewed =
        may_be_strided_view(output) ? as_strided_view(graph, *output.node) : std::nullopt;
    if (viewed && graph[viewed->base].kind == NodeKind::Placed) {
      // Its storage may hold more than the view shows, so the first output to view it gets no copy.
      if (owners.emplace(viewed->base, output.identity).first->second != output.identity) continue;
      output.node = viewed->base;
      output.view = viewed->view;
    }
    if (!viewed || graph[viewed->base].kind != NodeKind::Result) continue;
    // Distinct outputs never share memory, and none repeats or skips its elements.
    const StridedView& view = viewed->view;
    const bool is_dense =
        product(view.shape) == graph[viewed->base].elements() && std::ranges::count(view.strides, 0) == 0;
    const auto clashes = [&](const Output& other) {
      return other.node == viewed->base || (&other != &output && other.node == output.node);
    };
    if (!is_dense || std::ranges::any_of(graph.outputs, clashes)) continue;
    output.node = viewed->base;
    output.view = view;
  }
  return remove_dead_nodes(std::move(graph));
}

}  // namespace nvfuser
