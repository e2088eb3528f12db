#include "plan/settled.h"

#include <algorithm>

namespace nvfuser {
namespace {

bool follows_own_kernel(const Graph& graph, const Partition& parts, const Segment& segment) {
  return std::ranges::any_of(segment.accesses, [&](const Access& access) {
    const Node& node = graph[access.node];
    // What is written in place may need no launch.
    const bool is_made_by_kernel = node.argument < 0 && node.kind != NodeKind::Result && node.kind != NodeKind::Scatter;
    return !access.is_write && parts.is_stored[access.node] && is_made_by_kernel && node.elements() > 0;
  });
}

bool is_written(const Graph& graph, int argument) {
  const auto is_stored_in_it = [&](const Node& node) {
    return node.kind != NodeKind::Input && node.argument == argument;
  };
  const auto overlaps_it = [&](const Output& output) {
    return output.destination && std::ranges::count(output.destination->sharing, argument) != 0;
  };
  return std::ranges::any_of(graph.nodes, is_stored_in_it) || std::ranges::any_of(graph.outputs, overlaps_it);
}

}  // namespace

bool is_settled(const Graph& graph, const Partition& parts, const Segment& segment, NodeId tensor) {
  return graph[tensor].kind == NodeKind::Input && follows_own_kernel(graph, parts, segment) &&
         !is_written(graph, graph[tensor].argument);
}

}  // namespace nvfuser
