#include "explain/traffic_count.h"

#include <algorithm>

#include "explain/transfers.h"

namespace nvfuser {
namespace {

/// A scatter lives in the memory of its base.
NodeId holder_of(const Graph& graph, NodeId id) {
  while (graph[id].kind == NodeKind::Scatter) id = graph[id].operands[0];
  return id;
}

}  // namespace

TrafficCount::TrafficCount(const Graph& graph, const std::vector<bool>& is_stored)
    : graph_(graph), is_stored_(is_stored), reachable_(reachable_bytes(graph, is_stored)) {
  for (const Output& output : graph.outputs) {
    if (output.node) outputs_.insert(holder_of(graph, *output.node));
  }
  for (const Node& node : graph.nodes) {
    if (node.kind != NodeKind::Library) continue;
    for (const NodeId operand : node.operands) library_operands_.insert(holder_of(graph, operand));
  }
}

int64_t TrafficCount::not_yet_counted(NodeId tensor, int64_t bytes, bool is_write) {
  int64_t& counted = counted_[{tensor, is_write}];
  bytes = std::min(bytes, reachable_[tensor] - counted);
  counted += bytes;
  return bytes;
}

Program::Bytes TrafficCount::enter(const Segment& segment) {
  Program::Bytes moved;
  for (const auto& [node, bytes, is_write] : transfers_of(graph_, segment, is_stored_, reachable_)) {
    (is_write ? moved.written : moved.read) += bytes;
    const NodeId tensor = holder_of(graph_, node);
    const NodeKind kind = graph_[tensor].kind;
    const bool is_own_end = is_write ? outputs_.contains(tensor) : kind == NodeKind::Input;
    const bool is_library_end = is_write ? library_operands_.contains(tensor) : kind == NodeKind::Result;
    const int64_t first_time = is_own_end || is_library_end ? not_yet_counted(tensor, bytes, is_write) : 0;
    if (is_own_end) (is_write ? output_bytes_ : input_bytes_) += first_time;
    moved.needed += first_time;
  }
  return moved;
}

}  // namespace nvfuser
