#include <algorithm>
#include <array>

#include "passes/rewrites.h"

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

/// An op that can turn an error in the last bit into a large one, as floor(6 / 3) would.
bool is_discontinuous(const Node& node) {
  constexpr std::array steps = {"ceil", "floor", "fmod", "frac", "nextafter", "remainder", "round", "sign", "trunc"};
  return kindOf(node.dtype) < TypeKind::Floating || std::ranges::count(steps, name_of(node)) != 0;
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

/// How a value reaches a logarithm, a root or a divisor, any of which tells a subnormal number from 0.
enum class Exposure : uint8_t { None, InSum, Direct };

bool is_one_of(const Node& node, std::initializer_list<std::string_view> names) {
  return node.op && std::ranges::count(names, node.op->name) != 0;
}

Exposure exposure_of_operand(const Graph& graph, const Node& user, size_t position, Exposure own) {
  if (is_one_of(user, {"log", "log10", "log2", "reciprocal", "rsqrt", "sqrt"})) return Exposure::Direct;
  if (is_one_of(user, {"div", "truediv"})) return position == 1 ? Exposure::Direct : own;
  if (is_one_of(user, {"pow"})) return position == 0 ? Exposure::Direct : Exposure::None;
  if (is_one_of(user, {"add", "sub", "fma", "fma_minus", "minus_fma"})) {
    // A number that is added, such as 1 or an epsilon, drowns it.
    const auto is_number = [&](NodeId id) { return graph[id].operands.empty() && graph[id].shape.empty(); };
    const auto addends = std::span(user.operands).last(user.operands.size() == 2 ? 2 : 1);
    return std::ranges::any_of(addends, is_number) ? Exposure::None : std::min(own, Exposure::InSum);
  }
  if (user.kind == NodeKind::Library) return Exposure::None;
  const bool keeps_it_tiny =
      !user.op || is_one_of(user, {"abs", "maximum", "minimum", "mul", "neg", "relu", "segment_set", "set", "where"});
  return keeps_it_tiny ? own : Exposure::None;
}

/// Whether flushing each value to 0 could change a result by more than a subnormal number.
std::vector<bool> shows_flushing(const Graph& graph) {
  std::vector<Exposure> exposures(graph.size(), Exposure::None);
  for (NodeId id = graph.size(); id-- > 0;) {
    for (size_t position = 0; const NodeId operand : graph[id].operands) {
      const Exposure exposure = exposure_of_operand(graph, graph[id], position++, exposures[id]);
      exposures[operand] = std::max(exposures[operand], exposure);
    }
  }
  // A sum of exponentials that are taken about their maximum holds a 1.
  std::vector<bool> follows_maximum(graph.size());
  std::vector<bool> shows(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    follows_maximum[id] = is_one_of(graph[id], {"maximum", "minimum"}) ||
                          std::ranges::any_of(graph[id].operands, [&](NodeId each) { return follows_maximum[each]; });
    shows[id] = exposures[id] > (follows_maximum[id] ? Exposure::InSum : Exposure::None);
  }
  return shows;
}

}  // namespace

Graph use_hardware_math(Graph graph) {
  const std::vector<Origin> origins = origins_of(graph);
  const std::vector<Scrutiny> scrutiny = scrutiny_of(graph);
  const std::vector<bool> must_not_flush = shows_flushing(graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    if (node.kind != NodeKind::Elementwise || node.dtype != DataType::Float || !origins[id].is_narrow) continue;
    // The hardware's tanh has 11 good bits, which only a narrow result hides.
    if (scrutiny[id] > (node.op->name == "tanh" ? Scrutiny::Narrow : Scrutiny::Wide)) continue;
    if (must_not_flush[id] && is_one_of(node, {"exp", "sigmoid", "silu"})) continue;
    if (const ElementwiseOp* quicker = find_op("hardware_" + std::string(node.op->name))) node.op = quicker;
  }
  return graph;
}

}  // namespace nvfuser
