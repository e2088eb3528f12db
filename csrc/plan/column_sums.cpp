#include "plan/column_sums.h"

#include <algorithm>
#include <map>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

struct Extents {
  int64_t parallel = 1;
  int64_t reduced = 1;
};

Extents extents_of(const Segment& segment) {
  Extents extents;
  if (segment.form != Form::Sweeps || segment.least_vector_width() > 1) return extents;
  for (const Axis& axis : segment.axes) (axis.is_reduced ? extents.reduced : extents.parallel) *= axis.extent;
  return extents;
}

bool leads_to(const Graph& graph, std::span<const NodeId> sources, const Segment& segment) {
  std::vector<bool> is_reached(std::max(segment.anchors.back().node, sources.back()) + 1);
  for (const NodeId source : sources) is_reached[source] = true;
  for (NodeId id = sources.front(); id < std::ssize(is_reached); ++id) {
    if (std::ranges::any_of(graph[id].operands, [&](NodeId operand) { return is_reached[operand]; }))
      is_reached[id] = true;
  }
  return std::ranges::any_of(segment.anchors, [&](const Anchor& anchor) { return is_reached[anchor.node]; });
}

Graph with_partials(Graph old, const std::map<NodeId, int64_t>& blocks) {
  return transform_nodes(std::move(old), [&](Graph& graph, NodeId id, Node& node) {
    const auto found = blocks.find(id);
    if (found == blocks.end()) return;
    Node partial = node;
    partial.kind = NodeKind::Partial;
    partial.tensor_name = -1;
    partial.shape.insert(partial.shape.begin(), found->second);
    partial.strides.insert(partial.strides.begin(), node.elements());
    node.operands = {graph.add(std::move(partial))};
    node.as<attributes::Reduction>().axes = {0};
  });
}

}  // namespace

bool split_column_sums(Graph& graph, const Partition& parts, const Target& target, const Constraints& constraints) {
  // Reducing segments, by a tensor that they touch all of and by the length of their rows.
  std::map<std::pair<NodeId, int64_t>, const Segment*> touching;
  for (const Segment& segment : parts.segments) {
    const Extents extents = extents_of(segment);
    for (const Access& access : segment.accesses) {
      if (extents.reduced == 1 || graph[access.node].elements() != extents.parallel * extents.reduced) continue;
      const bool is_along_rows = std::ranges::any_of(access.offset.terms(), [&](const Term& term) {
        const std::optional<size_t> axis = Segment::axis_of(*term.atom);
        return term.scale == 1 && axis && segment.axes[*axis].is_reduced;
      });
      if (is_along_rows) touching.emplace(std::pair(access.node, extents.reduced), &segment);
    }
  }
  std::map<NodeId, int64_t> blocks;
  std::map<const Segment*, int64_t> total_bytes;
  for (const Segment& segment : parts.segments) {
    const Extents extents = extents_of(segment);
    const Segment* partner = nullptr;
    for (const Access& access : segment.accesses) {
      const auto found = touching.find({access.node, extents.parallel});
      if (found != touching.end() && found->second != &segment) partner = found->second;
    }
    std::vector<NodeId> sums;
    for (const Anchor& anchor : segment.anchors) {
      if (graph[anchor.node].kind == NodeKind::Reduce) sums.push_back(anchor.node);
    }
    if (!partner || segment.form != Form::Sweeps || sums.empty() || leads_to(graph, sums, *partner)) continue;
    if (std::ranges::any_of(sums, [&](NodeId id) { return graph[id].is_mean(); })) continue;
    const Workload work = flatten(graph, parts, segment);
    const int64_t count = work.columns_are_inner || work.passes().size() > 1
                              ? 0
                              : row_blocks_for(work.columns, work.rows, std::ssize(sums), target, constraints);
    for (const NodeId sum : sums) total_bytes[partner] += count ? dataTypeSize(graph[sum].dtype) : 0;
    if (count == 0 || total_bytes[partner] > fitted::kMostPartialBytes) continue;
    for (const NodeId sum : sums) blocks[sum] = count;
  }
  if (!blocks.empty()) graph = with_partials(std::move(graph), blocks);
  return !blocks.empty();
}

}  // namespace nvfuser
