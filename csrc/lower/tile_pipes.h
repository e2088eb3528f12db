#pragma once

// The TMA copies of a schedule, and all that orders them against the threads that read and write their tiles.
//
// Every load fills a ring, which has one slot unless the user asked for more. A slot's `full` mbarrier counts its
// bytes, and its `empty` one the threads that have finished with it. A store follows a proxy fence and a barrier, and
// is waited for before its tile is written again.

#include "kernel/builder.h"
#include "schedule/stages.h"

namespace nvfuser::kir {

class TilePipes {
 public:
  using Stages = std::span<const Stage>;
  using InLoop = std::function<void(LoopId, const std::function<void()>&)>;

  TilePipes(Builder& builder, const Schedule& schedule, InLoop in_loop)
      : builder_(builder), schedule_(schedule), in_loop_(std::move(in_loop)), pipes_(schedule.stages.size()) {}

  /// Adds the maps and the mbarriers, for which the whole block waits. `shared` gives a stage's buffer.
  void set_up(const Index& thread, const std::function<BufferId(size_t)>& shared);
  /// These two enclose the work of the threads that compute.
  void begin();
  void end();
  /// All that the one thread does which loads for the others.
  void run_loader();

  /// What one pass through the body of a loop has done so far.
  struct Body {
    bool has_drained_stores = false;
    /// The stages before this one have been fenced.
    size_t fenced = 0;
  };

  /// These two enclose stages that have more than `depth` loops in common with each other, but not with the rest.
  void before(Stages group, size_t depth, Body& body);
  void after(Stages group, size_t depth);

  /// Issues the loads of trip `trip`, with the loops inside it. `stage` is stage `number` as it is in that trip.
  void fill(size_t number, const Stage& stage, const Index& trip);
  void store(size_t number);

 private:
  struct Pipe {
    BufferId map = -1;
    BufferId shared = -1;
    BufferId full = -1;
    /// There is none if the ring is filled only once.
    BufferId empty = -1;
    /// The stages that read a load. If there are none, both are the load itself.
    size_t first_reader = 0;
    size_t last_reader = 0;
  };

  BufferId mbarriers(std::string_view stem, int64_t count, int64_t arrivals, const Index& thread);
  std::vector<ParallelType> issuing_indices(const Stage& stage) const;
  bool contains(Stages group, size_t number) const;
  bool is_stored_by_tma(size_t number) const;
  void in_loops(std::span<const LoopId> loops, const std::function<void()>& body) const;
  void issue_loads(size_t number, const Stage& stage, const Index& trip, int64_t lead);
  void load_for_others(std::span<const size_t> numbers, size_t depth);
  void wait_until_full(size_t number);
  void meet();

  Builder& builder_;
  const Schedule& schedule_;
  InLoop in_loop_;
  /// There is one for each stage.
  std::vector<Pipe> pipes_;
  BufferId store_queue_ = -1;
};

}  // namespace nvfuser::kir
