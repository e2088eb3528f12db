#include "graph/verify.h"

#include <algorithm>

#include "graph/views.h"
#include "support/require.h"

namespace nvfuser {
namespace {

void verify_node(const Graph& graph, const Node& node) {
  const auto operand = [&](size_t position) -> const Node& { return graph[node.operands.at(position)]; };
  const auto all_operands = [&](const auto& holds) {
    return std::ranges::all_of(node.operands, [&](NodeId id) { return holds(graph[id]); });
  };
  const auto fits_shape = [&](const Node& other) { return other.shape.empty() || other.shape == node.shape; };
  const auto has_same_type = [&](const Node& other) { return other.dtype == node.dtype; };
  switch (node.kind) {
    case NodeKind::Input:
    case NodeKind::Argument:
      NVF_ENSURE(node.operands.empty() && node.argument >= 0);
      break;
    case NodeKind::Constant:
    case NodeKind::Position:
      NVF_ENSURE(node.operands.empty());
      break;
    case NodeKind::Elementwise:
      NVF_ENSURE(node.op && std::ssize(node.operands) == node.op->arity && all_operands(fits_shape));
      break;
    case NodeKind::Cast:
      NVF_ENSURE(node.operands.size() == 1 && all_operands(fits_shape));
      break;
    case NodeKind::View:
      NVF_ENSURE(!node.maps.empty() && node.maps.size() == node.operands.size() && all_operands(has_same_type));
      for (size_t i = 0; i < node.maps.size(); ++i)
        NVF_ENSURE(node.maps[i].coordinates.size() == operand(i).shape.size());
      break;
    case NodeKind::Gather:
      NVF_ENSURE(has_same_type(operand(0)) && operand(1).shape == node.shape && node.axes.size() == 1);
      break;
    case NodeKind::Reduce:
      NVF_ENSURE(node.op && has_same_type(operand(0)) && without_axes(operand(0).shape, node.axes) == node.shape);
      break;
    case NodeKind::Partial:
      NVF_ENSURE(node.op && node.op->name != "mean" && has_same_type(operand(0)) && !node.shape.empty());
      break;
    case NodeKind::Scan:
    case NodeKind::Scatter:
      NVF_ENSURE(has_same_type(operand(0)) && operand(0).shape == node.shape && node.axes.size() == 1);
      break;
    case NodeKind::Library:
      NVF_ENSURE(node.library && node.library->is_scalar.size() == node.operands.size());
      break;
    case NodeKind::Result:
      NVF_ENSURE(operand(0).kind == NodeKind::Library &&
                 operand(0).library->results.at(node.axes.at(0)).shape == node.shape);
      break;
  }
}

/// A hand schedule adds the partial results of a grid reduction last, so there it is their operands that come first.
bool precedes(const Graph& graph, NodeId operand, NodeId user) {
  if (operand < 0 || operand >= graph.size()) return false;
  const auto is_earlier = [&](NodeId each) { return each < user; };
  return operand < user ||
         (graph[operand].kind == NodeKind::Partial && std::ranges::all_of(graph[operand].operands, is_earlier));
}

}  // namespace

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    NVF_ENSURE(std::ranges::all_of(graph[id].operands, [&](NodeId operand) { return precedes(graph, operand, id); }));
    verify_node(graph, graph[id]);
  }
  for (const Output& output : graph.outputs)
    NVF_ENSURE(output.node ? 0 <= *output.node && *output.node < graph.size() : output.argument >= 0);
}

}  // namespace nvfuser
