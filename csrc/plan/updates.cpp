#include "plan/updates.h"

#include <algorithm>

#include "plan/workload.h"

namespace nvfuser {
namespace {

bool reads_target(const Graph& graph, NodeId id, const Destination& target) {
  return graph[id].kind == NodeKind::Input && std::ranges::count(target.sharing, graph[id].argument) != 0;
}

bool is_safe_in_kernel(const Graph& graph, const Workload& work, NodeId update, const Destination& target) {
  const Write& write = *std::ranges::find(work.flow.writes, update, &Write::node);
  std::vector<ValueId> in_passes;
  for (const std::vector<ValueId>& pass : work.passes()) in_passes.insert(in_passes.end(), pass.begin(), pass.end());
  in_passes = work.backward_slice(in_passes, [&](ValueId id) { return work.flow[id].kind == FlowKind::Reduce; });
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& load = work.flow[id];
    if (load.kind != FlowKind::Load || !reads_target(graph, load.node, target)) continue;
    if (graph[load.node].argument != target.argument || load.index != write.offset) return false;
    // One thread writes a row's value, but every thread of the row reads it in a pass.
    if (!work.variations[id].by_column && std::ranges::count(in_passes, id) != 0) return false;
  }
  return true;
}

/// A thread of a matmul's epilogue loads all that it needs for some elements before it stores them.
bool reads_only_own_elements(const Graph& graph, const Segment& segment, NodeId update, const Destination& target) {
  return std::ranges::all_of(segment.accesses, [&](const Access& read) {
    const auto is_same = [&](const Access& write) { return write.node == update && write.offset == read.offset; };
    return !reads_target(graph, read.node, target) ||
           (graph[read.node].argument == target.argument && std::ranges::any_of(segment.accesses, is_same));
  });
}

bool is_safe(const Graph& graph, const Partition& parts, NodeId update, const Destination& target) {
  const auto own = std::ranges::find_if(parts.segments, [&](const Segment& segment) {
    return std::ranges::count(segment.anchors, update, &Anchor::node) != 0;
  });
  if (own == parts.segments.end()) return true;
  const auto reads = [&](const Segment& segment) {
    return std::ranges::any_of(segment.accesses,
                               [&](const Access& access) { return reads_target(graph, access.node, target); });
  };
  // A library call may yet refuse its operands, and a refused call must have changed nothing.
  const auto comes_too_late = [&](const Segment& later) { return reads(later) || later.is_library_call(graph); };
  if (std::any_of(own + 1, parts.segments.end(), comes_too_late)) return false;
  if (!reads(*own)) return true;
  if (own->form == Form::Matmul) return reads_only_own_elements(graph, *own, update, target);
  return own->form == Form::Sweeps && is_safe_in_kernel(graph, flatten(graph, parts, *own), update, target);
}

NodeId through_temporary(Graph& graph, NodeId update) {
  Node copy = graph[update];
  copy.operands = {update};
  copy.matmul_kernel = -1;
  copy.as<attributes::Elementwise>().runs_last = true;
  Node& temporary = graph.nodes[update];
  temporary.argument = -1;
  temporary.alignment = Node::kVectorBytes;
  temporary.strides = dense_strides_like(temporary.shape, temporary.strides);
  return graph.add(std::move(copy));
}

/// The node that an output's memory is allocated for. A scatter writes in that of its base.
NodeId owner_of(const Graph& graph, const Output& output) {
  NodeId id = output.node.value_or(0);
  while (graph[id].kind == NodeKind::Scatter) id = graph[id].operands[0];
  return id;
}

bool could_take_over(const Graph& graph, const Output& output, const Node& input) {
  if (!output.node || output.view || std::ranges::count(graph.outputs, output.node, &Output::node) > 1) return false;
  const Node& node = graph[owner_of(graph, output)];
  return !node.is_always_anchor() && node.argument < 0 && node.dtype == input.dtype &&
         node.elements() == input.elements();
}

bool is_whole_allocation(const Node& input) {
  return input.elements() > 0 && input.alignment == Node::kVectorBytes &&
         input.strides == dense_strides_like(input.shape, input.strides);
}

/// Whether its whole work is to copy an input onto itself, as the base of a scatter does once it has taken that over.
bool changes_nothing(const Graph& graph, const Segment& segment, const Node& input) {
  const Node& node = graph[segment.anchors[0].node];
  return segment.anchors.size() == 1 && node.argument == input.argument && node.computes("segment_set") &&
         &graph[node.operands[0]] == &input && node.strides == input.strides;
}

}  // namespace

void take_over_spare_inputs(Graph& graph, Partition& parts, std::span<const int> spare) {
  for (const Node& input : graph.nodes) {
    if (input.kind != NodeKind::Input || std::ranges::count(spare, input.argument) == 0) continue;
    if (!is_whole_allocation(input) || std::ranges::count(graph.outputs, input.argument, &Output::argument) != 0)
      continue;
    const Destination target{.argument = input.argument, .sharing = {input.argument}};
    const auto taker = std::ranges::find_if(graph.outputs, [&](const Output& output) {
      return could_take_over(graph, output, input) && is_safe(graph, parts, owner_of(graph, output), target);
    });
    if (taker == graph.outputs.end()) continue;
    graph.nodes[owner_of(graph, *taker)].argument = input.argument;
    std::erase_if(parts.segments, [&](const Segment& segment) { return changes_nothing(graph, segment, input); });
  }
}

Partition partition_around_updates(Graph& graph, Partition parts) {
  for (;; parts = partition(graph)) {
    std::vector<NodeId*> unsafe;
    for (Output& output : graph.outputs) {
      if (!output.node || !output.destination || graph[*output.node].runs_last()) continue;
      if (graph[*output.node].kind == NodeKind::Scatter) continue;  // choose_scatter_memory has seen to its readers
      if (!is_safe(graph, parts, *output.node, *output.destination)) unsafe.push_back(&*output.node);
    }
    if (unsafe.empty()) return parts;
    for (NodeId* update : unsafe) *update = through_temporary(graph, *update);
  }
}

}  // namespace nvfuser
