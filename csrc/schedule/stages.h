#pragma once

// A user's schedule, read into numbers and checked. It skips rewriting, partitioning and planning.

#include <map>

#include "passes/bind.h"
#include "passes/dataflow.h"
#include "plan/target.h"

namespace nvfuser {

struct ScheduledAxis {
  /// Its counter: the thread or block index if it is bound to one.
  Index position;
  int64_t extent;
  ParallelType type;
  bool is_reduced;
};

/// One loop nest, for a reduction or an output. Other values are computed where they are used.
struct Stage {
  NodeId node;
  std::vector<ScheduledAxis> axes;
  /// One value, over the positions of the axes.
  Dataflow flow;
  /// Where the positions are inside the tensor.
  Condition inside;
  /// A thread holds its own results: one for each position of the serial, unreduced axes.
  int64_t held_elements = 1;
  Index held_slot;
  /// For each load of an earlier stage's result, the slot that holds it.
  std::map<ValueId, Index> read_slots;
  bool is_output = false;
};

struct Schedule {
  std::vector<Stage> stages;
  /// The extent of each thread and block index in use. Those of threads are padded to powers of two.
  std::map<ParallelType, int64_t> launch;

  Index position(ParallelType type) const;
  int64_t extent(ParallelType type) const;
};

constexpr bool is_thread_index(ParallelType type) { return ParallelType::TIDx <= type && type <= ParallelType::TIDz; }
constexpr bool is_launch_index(ParallelType type) { return isParallelTypeThread(type); }

/// Refuses, naming the tensor and axis, a schedule that would change the result or cannot be launched.
Schedule read_schedule(const Fusion& fusion, const BoundFusion& bound, const Target& target);

}  // namespace nvfuser
