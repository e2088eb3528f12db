#pragma once

#include <map>
#include <set>

#include "compiler/pipeline.h"
#include "explain/traffic_count.h"

namespace nvfuser {

/// Builds a program step by step. Each tensor gets a slot, which is allocated for the step that writes it and
/// released after the last that reads it.
class Assembler {
 public:
  Assembler(const Graph& graph, const std::vector<bool>& is_stored, size_t argument_count);

  void add_kernel(std::span<const Segment> segments, Program::Kernel made);
  void add_library_call(const Segment& segment);
  Program finish() &&;

 private:
  Program::Slot new_slot(TensorLayout layout);
  /// The slot is for use by the latest step.
  Program::Slot slot_of(NodeId id);
  std::set<Program::Slot> seen_by_host() const;
  int64_t bytes_in_pool(Program::Slot slot) const;
  void allocate_before_writing();
  void pool_small_tensors();
  Program::Operand library_operand(const Node& call, size_t position);

  const Graph& graph_;
  TrafficCount traffic_;
  Program program_;
  std::map<NodeId, Program::Slot> slots_;
  std::map<Program::Slot, size_t> last_uses_;
  /// These are the first kernels to write each argument that is updated in place.
  std::map<Program::Slot, std::optional<int>> first_writers_;
  std::multimap<NodeId, NodeId> library_results_;
};

/// The draft's kernels are loaded.
Program assemble(Draft made, bool is_by_hand);

}  // namespace nvfuser
