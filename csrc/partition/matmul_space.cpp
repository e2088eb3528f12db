#include "partition/matmul_space.h"

#include <algorithm>
#include <set>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

constexpr int64_t kVector = Node::kVectorBytes / 2;

/// The way from a kernel's products or reductions to a node. An epilogue stores nothing on it, so to evaluate the node
/// takes a call for each step, and a time that multiplies at each view which picks, joins or divides coordinates.
struct Distance {
  int64_t steps = 0;
  int64_t growth = 1;

  bool is_too_far() const { return steps > 2 * fitted::kMostEpilogueValues || growth > fitted::kMostMentions; }
};

int64_t growth_at(const Graph& graph, const Node& node) {
  if (node.maps().empty()) return 1;
  const auto is_affine = [](const IndexMap& map) { return std::ranges::all_of(map.coordinates, &Index::is_affine); };
  const bool picks = node.elements() < graph[node.operands[0]].elements();
  return std::ssize(node.maps()) * (picks ? 2 : 1) * (std::ranges::all_of(node.maps(), is_affine) ? 1 : 4);
}

}  // namespace

std::vector<Standing> standings_towards(const Graph& graph, int32_t kernel) {
  std::vector<Standing> standings(graph.size());
  std::vector<Distance> distances(graph.size());
  // If one anchor of another matmul's kernel waits for this kernel, so do all of them.
  std::set<int32_t> waiting;
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      const bool is_pointwise = (node.op() || node.kind == NodeKind::Cast || node.kind == NodeKind::View) &&
                                !node.runs_last() && node.matmul_kernel < 0;
      Standing standing = waiting.contains(node.matmul_kernel) ? Standing::After : Standing::Before;
      Distance& distance = distances[id] = {};
      for (const NodeId operand : node.operands) {
        const bool passes = is_pointwise && !graph[operand].has(Trait::EndsKernel);
        if (standings[operand] != Standing::Before)
          standing = std::max(standing, passes ? standings[operand] : Standing::After);
        if (standings[operand] != Standing::Inside || node.is_always_anchor()) continue;
        distance = {std::max(distance.steps, distances[operand].steps + 1),
                    std::max(distance.growth, distances[operand].growth * growth_at(graph, node))};
      }
      if (distance.is_too_far()) standing = Standing::After;
      standings[id] = node.matmul_kernel == kernel ? Standing::Inside : standing;
      if (standings[id] == Standing::After && node.matmul_kernel >= 0)
        has_changed |= waiting.insert(node.matmul_kernel).second;
    }
  }
  return standings;
}

std::vector<NodeId> anchors_of_matmul(const Graph& graph, int32_t kernel) {
  std::vector<NodeId> anchors;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].matmul_kernel == kernel) anchors.push_back(id);
  }
  return anchors;
}

bool includes_all(const Shape& axes, const Shape& wanted) {
  return std::ranges::all_of(wanted, [&](int64_t axis) { return std::ranges::count(axes, axis) != 0; });
}

Shape MatmulSides::extents_of(const Shape& axes) const {
  Shape extents;
  for (const int64_t axis : axes) extents.push_back(shape[axis]);
  return extents;
}

std::vector<Index> MatmulSides::coordinates_at(const Index& row, const Index& column) const {
  std::vector<Index> coordinates(shape.size());
  for (const auto& [flat, axes] : {std::pair(&row, &rows), std::pair(&column, &columns)}) {
    for (size_t i = 0; Index& coordinate : unflatten(*flat, extents_of(*axes)))
      coordinates[(*axes)[i++]] = std::move(coordinate);
  }
  return coordinates;
}

int64_t MatmulSides::span_within_warp(const Shape& reduced) const {
  int64_t span = 1;
  for (size_t i = columns.size(); i > 0 && std::ranges::count(reduced, columns[i - 1]) != 0; --i)
    span *= shape[columns[i - 1]];
  if (span == 1 || padding > 0 || span != product(extents_of(reduced)) || span > fitted::kRowPartialColumns) return 0;
  if (span == column_count()) return std::max(ceil_pow2(span), kVector);
  return span >= kVector && span == floor_pow2(span) ? span : 0;
}

std::optional<MatmulSides> sides_of(const Graph& graph, int32_t kernel, NodeId id) {
  std::vector<bool> is_loaded;
  for (NodeId other = 0; const Standing standing : standings_towards(graph, kernel))
    is_loaded.push_back(graph[other++].is_always_anchor() || standing != Standing::Inside);
  MatmulSides sides{graph[id].shape};
  const Dataflow flow = evaluate_reads(graph, {{Anchor{id, coordinates_of(sides.shape)}}}, is_loaded);
  const auto sum = std::ranges::find_if(flow.values, [&](const Flow& value) {
    const Node& node = graph[value.node];
    return value.kind == FlowKind::Load && node.kind == NodeKind::Matmul && node.matmul_kernel == kernel;
  });
  if (sum == flow.values.end() || graph[id].elements() == 0) return std::nullopt;
  const auto& matmul = graph[sum->node].as<attributes::Matmul>();
  const Index flat = offset_of(sum->coordinates, row_major_strides(graph[sum->node].shape));
  const auto step = [&](int64_t axis) {
    const auto at = [&](int64_t position) {
      return flat.evaluate([&](const Atom& atom) { return atom.symbol == Symbol::coordinate(axis) ? position : 0; });
    };
    return std::abs(at(1) - at(0));
  };
  for (int64_t axis = 0; axis < std::ssize(sides.shape); ++axis) {
    if (sides.shape[axis] > 1) (step(axis) >= matmul.columns ? sides.rows : sides.columns).push_back(axis);
  }
  std::ranges::stable_sort(sides.rows, std::greater(), step);
  std::ranges::stable_sort(sides.columns, std::greater(), step);
  const int64_t missing = matmul.columns - sides.column_count();
  const bool divides = matmul.columns % sides.column_count() == 0;
  if (!divides && sides.columns.size() == 1 && 0 < missing && missing < kVector) sides.padding = missing;
  const bool fits =
      product(sides.extents_of(sides.rows)) == matmul.batch * matmul.rows && (divides || sides.padding > 0);
  return fits ? std::optional(sides) : std::nullopt;
}

}  // namespace nvfuser
