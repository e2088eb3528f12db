#include <algorithm>
#include <numeric>

#include "passes/rewrites.h"

namespace nvfuser {
namespace {

constexpr int64_t kLongRun = 32;
/// Below these, the second step costs more than the first saves.
constexpr int64_t kLeastOuter = 64;
constexpr int64_t kLeastElements = 1 << 20;

/// The reduced axes that lie outside a short innermost run of reduced elements, if they are worth a step of their own.
Shape outer_axes(const Node& reduction, const Node& operand) {
  if (operand.elements() < kLeastElements) return {};
  Shape order(operand.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int64_t axis) { return operand.shape[axis] == 1; });
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return operand.strides[axis]; });
  Shape outer;
  int64_t run = 1;
  int64_t outer_extent = 1;
  for (bool is_in_run = true; const int64_t axis : order) {
    const bool is_reduced = std::ranges::count(reduction.axes, axis) != 0;
    is_in_run &= is_reduced;
    if (is_reduced) (is_in_run ? run : outer_extent) *= operand.shape[axis];
    if (is_reduced && !is_in_run) outer.push_back(axis);
  }
  std::ranges::sort(outer);
  return run > 1 && run < kLongRun && outer_extent >= kLeastOuter ? outer : Shape();
}

}  // namespace

Graph split_interleaved_reductions(Graph old) {
  const auto is_split = [&](const Node& node) {
    return node.kind == NodeKind::Reduce && !outer_axes(node, old[node.operands[0]]).empty();
  };
  if (std::ranges::none_of(old.nodes, is_split)) return old;
  return transform_nodes(std::move(old), [](Graph& graph, NodeId, Node& node) {
    if (node.kind != NodeKind::Reduce) return;
    const Node& operand = graph[node.operands[0]];
    Node first{.kind = NodeKind::Reduce,
               .dtype = node.dtype,
               .operands = node.operands,
               .op = node.op,
               .axes = outer_axes(node, operand)};
    if (first.axes.empty()) return;
    Shape inner;
    for (int64_t axis = 0; axis < std::ssize(operand.shape); ++axis) {
      if (std::ranges::count(first.axes, axis) != 0) continue;
      if (std::ranges::count(node.axes, axis) != 0) inner.push_back(std::ssize(first.shape));
      first.shape.push_back(operand.shape[axis]);
      first.strides.push_back(operand.strides[axis]);
    }
    first.strides = dense_strides_like(first.shape, first.strides);
    node.operands = {graph.add(std::move(first))};
    node.axes = std::move(inner);
  });
}

}  // namespace nvfuser
