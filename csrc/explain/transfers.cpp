#include "explain/transfers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

namespace nvfuser {
namespace {

/// At most how many values an offset takes. It is a double because ranges may multiply past 64 bits.
double positions_of(const Index& offset) {
  std::vector<Symbol> seen;
  double count = 1;
  offset.for_each_symbol([&](const Atom& atom) {
    if (std::ranges::count(seen, atom.symbol) != 0) return;
    seen.emplace_back(atom.symbol);
    count *= static_cast<double>(atom.range.max - atom.range.min) + 1;
  });
  return count;
}

int64_t distinct_elements(const Node& node) {
  if (node.kind != NodeKind::Input || node.elements() == 0) return node.elements();
  int64_t count = 1;
  int64_t span = 1;
  for (size_t axis = 0; axis < node.shape.size(); ++axis) {
    if (node.strides[axis] != 0) count *= node.shape[axis];
    span += (node.shape[axis] - 1) * node.strides[axis];
  }
  return std::min(count, span);
}

}  // namespace

std::vector<int64_t> reachable_bytes(const Graph& graph, const std::vector<bool>& is_stored) {
  std::vector<int64_t> elements(graph.size());
  std::vector<int64_t> bytes(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const bool takes_all = node.is_always_anchor();
    const bool is_whole = takes_all || (is_stored[id] && node.kind != NodeKind::Input);
    const int64_t own = is_whole ? node.elements() : std::min(elements[id], distinct_elements(node));
    bytes[id] = own * dataTypeSize(node.dtype);
    for (const NodeId operand : node.operands) {
      const int64_t left = graph[operand].elements() - elements[operand];
      elements[operand] += takes_all ? left : std::min(own, left);
    }
  }
  return bytes;
}

std::vector<Transfer> transfers_of(const Graph& graph, const Segment& segment, const std::vector<bool>& is_stored,
                                   std::span<const int64_t> reachable) {
  const NodeId first = segment.anchors[0].node;
  const bool is_call = segment.is_library_call(graph);
  double iterations = segment.axes.empty() ? std::numeric_limits<double>::infinity() : 1;
  for (const Axis& axis : segment.axes) iterations *= static_cast<double>(axis.extent);
  std::vector<Transfer> transfers;
  for (size_t position = 0; position < segment.accesses.size(); ++position) {
    const auto& [id, offset, is_write] = segment.accesses[position];
    const Node& node = graph[id];
    const bool is_in_place_base = graph[first].kind == NodeKind::Scatter && position == 0;
    const bool is_number = node.kind == NodeKind::Constant || node.kind == NodeKind::Argument;
    if (is_in_place_base || (is_number && node.shape.empty() && !is_write) || (is_write && !is_call && !is_stored[id]))
      continue;
    double elements = std::min(positions_of(offset), iterations);
    if (is_call)
      elements = static_cast<double>(is_write ? node.elements()
                                              : product(graph[first].as<attributes::Library>().views[position].shape));
    if (node.kind == NodeKind::Scatter && id == first) elements = static_cast<double>(product(domain_of(graph, id)));
    const auto is_same = [&](const Transfer& each) { return each.node == id && each.is_write == is_write; };
    auto same = std::ranges::find_if(transfers, is_same);
    if (same == transfers.end()) same = transfers.insert(same, {id, 0, is_write});
    const double bytes = static_cast<double>(same->bytes) + elements * static_cast<double>(dataTypeSize(node.dtype));
    same->bytes = std::llround(std::min(bytes, static_cast<double>(reachable[id])));
  }
  return transfers;
}

int64_t bytes_read_again(const Plan& plan) {
  const Workload& work = plan.work;
  if (plan.is_persistent) return 0;
  std::set<ValueId> seen;
  for (const auto& [written, load] : work.read_back) seen.insert(load);
  int64_t bytes_in_row = 0;
  for (const std::vector<ValueId>& pass : work.passes()) {
    for (const ValueId id : work.element_loads(pass)) {
      if (seen.insert(id).second || !(work.variations[id].by_row || work.rows == 1)) continue;
      const bool is_staged = std::ranges::count(plan.staged_loads, id) != 0;
      const int64_t held = is_staged ? plan.persistent_tiles * plan.blocks_per_row * plan.columns.tile() : 0;
      bytes_in_row += std::max<int64_t>(work.columns - held, 0) * dataTypeSize(work.flow[id].dtype);
    }
  }
  return bytes_in_row * work.rows;
}

}  // namespace nvfuser
