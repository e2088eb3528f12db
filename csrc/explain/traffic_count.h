#pragma once

#include <map>
#include <set>

#include "partition/segment.h"
#include "runtime/program.h"

namespace nvfuser {

/// Counts the bytes that a program's steps move, and which of them any program would have to.
class TrafficCount {
 public:
  TrafficCount(const Graph& graph, const std::vector<bool>& is_stored);

  /// Takes each step once, in order.
  Program::Bytes enter(const Segment& segment);

  int64_t input_bytes() const { return input_bytes_; }
  int64_t output_bytes() const { return output_bytes_; }

 private:
  /// Returns as many of `bytes` as earlier steps have left uncounted of a tensor.
  int64_t not_yet_counted(NodeId tensor, int64_t bytes, bool is_write);

  const Graph& graph_;
  const std::vector<bool>& is_stored_;
  std::vector<int64_t> reachable_;
  std::set<NodeId> outputs_;
  std::set<NodeId> library_operands_;
  std::map<std::pair<NodeId, bool>, int64_t> counted_;
  int64_t input_bytes_ = 0;
  int64_t output_bytes_ = 0;
};

}  // namespace nvfuser
