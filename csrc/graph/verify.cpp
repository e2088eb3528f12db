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
  const auto is_axis_of = [](int64_t axis, const Node& other) { return 0 <= axis && axis < std::ssize(other.shape); };
  const bool is_bare = node.if_is<std::monostate>() != nullptr;
  const auto* elementwise = node.if_is<attributes::Elementwise>();
  const auto* indexed = node.if_is<attributes::Indexed>();
  const auto* scatter = node.if_is<attributes::Scatter>();
  const auto* reduction = node.if_is<attributes::Reduction>();
  const auto* library = node.if_is<attributes::Library>();
  const auto* result = node.if_is<attributes::Result>();
  switch (node.kind) {
    case NodeKind::Input:
      NVF_ENSURE(is_bare && node.operands.empty() && node.argument >= 0);
      break;
    case NodeKind::Argument:
      NVF_ENSURE(node.if_is<attributes::Argument>() && node.operands.empty() && node.argument >= 0);
      break;
    case NodeKind::Constant:
      NVF_ENSURE(node.if_is<attributes::Constant>() && node.operands.empty());
      break;
    case NodeKind::Position:
      NVF_ENSURE(is_bare && node.operands.empty());
      break;
    case NodeKind::Elementwise:
      NVF_ENSURE(elementwise && std::ssize(node.operands) == elementwise->op->arity && all_operands(fits_shape));
      break;
    case NodeKind::Cast:
      NVF_ENSURE(is_bare && node.operands.size() == 1 && all_operands(fits_shape));
      break;
    case NodeKind::View:
      NVF_ENSURE(node.if_is<attributes::View>() && !node.operands.empty() && all_operands(has_same_type));
      NVF_ENSURE(node.maps().size() == node.operands.size());
      for (size_t i = 0; i < node.operands.size(); ++i)
        NVF_ENSURE(node.maps()[i].coordinates.size() == operand(i).shape.size());
      break;
    case NodeKind::Gather:
      NVF_ENSURE(indexed && is_axis_of(indexed->axis, operand(0)) && has_same_type(operand(0)) &&
                 operand(1).shape == node.shape);
      break;
    case NodeKind::Reduce:
    case NodeKind::VectorReduce:
      NVF_ENSURE(reduction && has_same_type(operand(0)) &&
                 without_axes(operand(0).shape, reduction->axes) == node.shape);
      break;
    case NodeKind::Partial:
      NVF_ENSURE(reduction && reduction->op != &kMean && has_same_type(operand(0)) && !node.shape.empty());
      break;
    case NodeKind::Scan:
      NVF_ENSURE(reduction && reduction->axes.size() == 1 && has_same_type(operand(0)) &&
                 operand(0).shape == node.shape);
      break;
    case NodeKind::Scatter:
      NVF_ENSURE(scatter && scatter->place.size() == node.shape.size() && has_same_type(operand(0)) &&
                 has_same_type(operand(1)) && operand(0).shape == node.shape);
      NVF_ENSURE(node.operands.size() == 2
                     ? !scatter->combiner
                     : is_axis_of(scatter->axis, operand(1)) && operand(2).shape == operand(1).shape);
      break;
    case NodeKind::Placed:
      NVF_ENSURE(scatter && !scatter->combiner && scatter->place.size() == node.shape.size() &&
                 has_same_type(operand(0)) && (node.operands.size() == 1 || operand(1).shape == operand(0).shape));
      break;
    case NodeKind::Product:
      NVF_ENSURE(is_bare && node.dtype == DataType::Float && operand(0).dtype == operand(1).dtype &&
                 operand(0).shape.at(1) == operand(1).shape.at(1));
      NVF_ENSURE((node.shape == Shape{operand(0).shape[0], operand(1).shape[0]}));
      break;
    case NodeKind::Matmul: {
      const auto& matmul = node.as<attributes::Matmul>();
      NVF_ENSURE(node.operands.size() == 2 * matmul.terms.size() + (matmul.bias ? 1 : 0) &&
                 all_operands(has_same_type));
      NVF_ENSURE(node.elements() == matmul.batch * matmul.rows * matmul.columns && node.matmul_kernel >= 0);
      break;
    }
    case NodeKind::Library:
      NVF_ENSURE(library && library->op->is_scalar.size() == node.operands.size());
      break;
    case NodeKind::Result:
      NVF_ENSURE(result && operand(0).kind == NodeKind::Library &&
                 operand(0).as<attributes::Library>().op->results.at(result->number).shape == node.shape);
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
