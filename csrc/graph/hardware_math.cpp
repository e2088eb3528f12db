#include <algorithm>

#include "graph/rewrites.h"

namespace nvfuser {
namespace {

/// The largest floating inputs that a value is computed from.
struct Origin {
  int64_t elements = 0;
  bool is_narrow = false;
};

std::vector<Origin> origins_of(const Graph& graph) {
  std::vector<Origin> origins;
  for (const Node& node : graph.nodes) {
    Origin origin;
    if ((node.kind == NodeKind::Input || node.kind == NodeKind::Result) && kindOf(node.dtype) >= TypeKind::Floating) {
      origin = {node.elements(), isNarrowFloat(node.dtype)};
    }
    for (const NodeId operand : node.kind == NodeKind::Result ? std::span<const NodeId>() : node.operands) {
      const Origin other = origins[operand];
      if (other.elements > origin.elements) origin = other;
      if (other.elements == origin.elements) origin.is_narrow &= other.is_narrow;
    }
    origins.push_back(origin);
  }
  return origins;
}

/// How closely a value is looked at before it is rounded to a narrow float.
enum class Scrutiny : uint8_t { Narrow, Wide, Exact };

bool is_discontinuous(const Node& node) {
  return kindOf(node.dtype) < TypeKind::Floating || node.has(Trait::Discontinuous);
}

std::vector<Scrutiny> scrutiny_of(const Graph& graph) {
  std::vector<Scrutiny> scrutiny(graph.size(), Scrutiny::Narrow);
  for (const Output& output : graph.outputs) {
    if (output.node) scrutiny[*output.node] = Scrutiny::Wide;
  }
  for (NodeId id = graph.size(); id-- > 0;) {
    if (isNarrowFloat(graph[id].dtype)) continue;
    const Scrutiny passed_on = is_discontinuous(graph[id]) ? Scrutiny::Exact : scrutiny[id];
    for (const NodeId operand : graph[id].operands) scrutiny[operand] = std::max(scrutiny[operand], passed_on);
  }
  return scrutiny;
}

}  // namespace

Graph use_hardware_math(Graph graph) {
  const std::vector<Origin> origins = origins_of(graph);
  const std::vector<Scrutiny> scrutiny = scrutiny_of(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    if (node.kind != NodeKind::Elementwise || node.dtype != DataType::Float || !origins[id].is_narrow) continue;
    if (scrutiny[id] > (node.has(Trait::CoarseInHardware) ? Scrutiny::Narrow : Scrutiny::Wide)) continue;
    if (const ElementwiseOp* quicker = node.op()->in_hardware) node.as<attributes::Elementwise>().op = quicker;
  }
  return graph;
}

}  // namespace nvfuser
