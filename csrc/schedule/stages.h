#pragma once

// A user's schedule, read into numbers and checked. It skips rewriting, partitioning and planning.

#include <algorithm>
#include <map>
#include <variant>

#include "graph/arguments.h"
#include "graph/dataflow.h"
#include "plan/reduction_group.h"
#include "schedule/loop_tree.h"
#include "target/tensor_map.h"

namespace nvfuser {

struct ScheduledLoop {
  /// Its counter: the thread or block index if it is bound to one.
  Index position;
  Number extent = 1;
  ParallelType type = ParallelType::Serial;

  /// Whether a thread goes through its body more than once.
  bool has_trips() const { return extent != 1 && (type == ParallelType::Serial || type == ParallelType::Unroll); }
};

/// Somewhere that a stage leaves its results.
struct Storage {
  enum class Place : uint8_t { Registers, Shared, Global };

  Place place;
  /// The tensor, if it is Global.
  NodeId node = -1;
  int64_t elements = 0;
  Index offset;
  /// Where several threads have one element, only the first writes it.
  Condition is_writer;
  /// Some thread reads what another wrote.
  bool is_exchanged = false;
  /// It counts bytes.
  int64_t alignment = Node::kVectorBytes;
};

struct Accumulators {
  const ReductionOp* op;
  /// They start afresh inside this many loops, and have a slot for each position of `kept_loops`.
  size_t depth;
  std::vector<LoopId> kept_loops;
  int64_t elements = 1;
  Index slot;
  /// The threads along each reduced thread index combine their results, one index after another.
  std::vector<ReductionGroup> groups;
};

/// The TMA instruction that a stage issues at each position of its loops. Those bound to Bulk have no positions.
struct TileCopy {
  bool is_store;
  /// The side in global memory.
  NodeId node;
  TensorMap map;
  std::vector<Index> corner;
  /// Where the tile starts in shared memory.
  Index offset;
  /// Where the tile has any element of the tensor.
  Condition is_inside;
};

/// The slots that a stage's storage has for the trips of the loops around it.
struct Ring {
  int64_t slots = 1;
  /// By how many trips it may be filled ahead of its readers.
  int64_t distance = 0;
  /// The schedule's loaders fill it.
  bool is_specialized = false;
  /// How many loops are outside the first that has trips.
  size_t depth = 0;
  /// These count through all the loops around the storage.
  Index trip;
  Number trips = 1;
  /// Offsets into the storage mention this symbol, which stands for `trip % slots`. With one slot it is 0.
  Index slot;
};

/// An `ldmatrix` that takes the place of a vectorized loop.
struct MatrixLoad {
  /// The offset of the row that this thread names.
  Index row;
  bool transposes;
};

/// The warpgroup that fills the specialised rings. It follows the threads that compute.
struct Loaders {
  static constexpr int64_t kThreads = 128;

  ParallelType along;
  /// For each of its threads, and for each of the others.
  std::optional<std::pair<int64_t, int64_t>> registers;
  int64_t registers_at_launch = 0;
};

/// A tensor that is computed in loops of its own, and not merely where it is used.
struct Stage {
  /// A load from the first storage of an earlier stage.
  struct Read {
    size_t stage;
    Index offset;
  };

  NodeId node;
  /// The outermost comes first. Stages that are inlined in each other start with the same ones.
  std::vector<LoopId> loops;
  /// How many of those are around its storage.
  size_t scope;
  /// One value, over the positions of the loops: the element, or for a reduction its operand. It is empty if there is
  /// none.
  Dataflow flow;
  /// Where that value exists, and where the result does.
  Condition computes;
  Condition has_result;
  std::optional<Accumulators> accumulators;
  std::vector<Storage> storages;
  std::map<ValueId, Read> reads;
  /// The loads that its vectorized loop makes first, a vector at a time.
  std::vector<ValueId> vector_loads;
  std::optional<TileCopy> tile;
  /// Every TMA load has one.
  std::optional<Ring> ring;
  std::optional<MatrixLoad> matrices;

  bool is_tile_load() const { return tile && !tile->is_store; }
  bool is_tile_store() const { return tile && tile->is_store; }
  bool reads_from(size_t stage) const {
    return std::ranges::any_of(reads, [&](const auto& entry) { return entry.second.stage == stage; });
  }
};

/// How many outer loops two stages share.
inline size_t common_loops_of(const Stage& a, const Stage& b) {
  return std::ranges::mismatch(a.loops, b.loops).in1 - a.loops.begin();
}

/// One kernel.
struct Schedule {
  /// Producers come first, and the stages in one loop are together.
  std::vector<Stage> stages;
  std::vector<ScheduledLoop> loops;
  /// The extent of each thread and block index in use.
  std::map<ParallelType, int64_t> launch;
  /// `launch` and `threads` leave them out.
  std::optional<Loaders> loaders;
  bool uses_dependent_launch = false;
  /// It names each axis that is reduced across threads.
  std::vector<std::string> exchangers;

  /// The vectorized one of these loops, or null.
  const ScheduledLoop* vector_loop_of(std::span<const LoopId> ids) const {
    for (const LoopId id : ids) {
      if (loops[id].type == ParallelType::Vectorize) return &loops[id];
    }
    return nullptr;
  }

  /// How far apart the threads are that differ by 1 in a thread index.
  int64_t thread_stride(ParallelType type) const {
    return (type > ParallelType::TIDx ? extent(ParallelType::TIDx) : 1) *
           (type > ParallelType::TIDy ? extent(ParallelType::TIDy) : 1);
  }
  int64_t threads() const { return thread_stride(ParallelType::TIDz) * extent(ParallelType::TIDz); }
  Index position(ParallelType type) const { return Index::counter(format_as(type), extent(type)); }
  int64_t extent(ParallelType type) const { return launch.contains(type) ? launch.at(type) : 1; }
};

struct ScheduledFusion {
  Graph graph;
  size_t argument_count;
  /// Each is a kernel as scheduled, or a node that is left to the planner: the end of a reduction across blocks, an
  /// output that no schedule describes, or the copy of an in-place output to its input.
  std::vector<std::variant<Schedule, NodeId>> steps;
  std::vector<bool> is_stored;
};

/// Refuses, naming the tensor and axis, a schedule that would change the result or cannot be launched.
ScheduledFusion read_schedule(const Fusion& fusion, std::span<const Argument> arguments, const Target& target);

}  // namespace nvfuser
