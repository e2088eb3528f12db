#include "lower/tile_pipes.h"

#include <algorithm>
#include <utility>

namespace nvfuser::kir {
namespace {

using enum ParallelType;
using Sync = Mbarrier::Kind;

/// A store would overrun a tensor that ends within 16 bytes, so its map stops short of these last elements. Only a map
/// of one dimension has any, since outputs are dense.
int64_t tail_of(const TileCopy& tile) {
  return tile.is_store ? tile.map.dimensions[0].size % (TensorMap::kAlignment / tile.map.element_bytes) : 0;
}

}  // namespace

BufferId TilePipes::mbarriers(std::string_view stem, int64_t count, int64_t arrivals, const Index& thread) {
  const BufferId buffer = builder_.scratch(stem, DataType::Int, count, Space::Piped);
  builder_.guard(Condition::below(thread, 1), [&] {
    builder_.loop("which", count, LoopKind::Unrolled,
                  [&](const Index& which) { builder_.add(Mbarrier{Sync::Init, buffer, which, arrivals}); });
  });
  return buffer;
}

/// Along any other thread index, only the first thread issues.
std::vector<ParallelType> TilePipes::issuing_indices(const Stage& stage) const {
  std::vector<ParallelType> types = {TIDx, TIDy, TIDz};
  std::erase_if(types, [&](ParallelType type) { return stage.storages[0].is_writer.mentions(format_as(type)); });
  return types;
}

void TilePipes::set_up(const Index& thread, const std::function<BufferId(size_t)>& shared) {
  bool has_mbarriers = false;
  for (size_t number = 0; number < pipes_.size(); ++number) {
    const Stage& stage = schedule_.stages[number];
    if (!stage.tile) continue;
    Pipe& pipe = pipes_[number];
    TensorMap map = stage.tile->map;
    map.dimensions[0].size -= tail_of(*stage.tile);
    if (map.dimensions[0].size > 0) pipe.map = builder_.tensor_map(stage.tile->node, map, stage.tile->is_store);
    pipe.shared = shared(stage.tile->is_store ? stage.reads.at(0).stage : number);
    if (stage.tile->is_store) continue;
    int64_t issuers = 1;
    for (const ParallelType type : issuing_indices(stage)) issuers *= schedule_.extent(type);
    pipe.full = mbarriers("full", stage.ring->slots, stage.ring->is_specialized ? 1 : issuers, thread);
    if (stage.ring->trips != 1) pipe.empty = mbarriers("empty", stage.ring->slots, schedule_.threads(), thread);
    has_mbarriers = true;
    pipe.first_reader = pipe.last_reader = number;
    for (size_t reader = number + 1; reader < pipes_.size(); ++reader) {
      if (!schedule_.stages[reader].reads_from(number)) continue;
      if (pipe.first_reader == number) pipe.first_reader = reader;
      pipe.last_reader = reader;
    }
  }
  if (!has_mbarriers) return;
  // TMA signals the mbarriers through the async proxy.
  builder_.guard(Condition::below(thread, 1), [&] { builder_.add(ProxyFence{}); });
  builder_.add(Barrier{});
  builder_.end_early_part();
}

void TilePipes::begin() {
  if (std::ranges::none_of(schedule_.stages, &Stage::is_tile_store)) return;
  store_queue_ = builder_.local("stores", DataType::Int, 1);
  builder_.buffer(store_queue_).record = "StoreQueue";
}

// The block's shared memory goes to another once its threads have left.
void TilePipes::end() {
  if (store_queue_ >= 0) builder_.add(WaitGroup{store_queue_, 0});
}

void TilePipes::meet() { builder_.add(Barrier{schedule_.loaders ? schedule_.threads() : 0}); }

bool TilePipes::contains(Stages group, size_t number) const {
  const Stage* stage = &schedule_.stages[number];
  return group.data() <= stage && stage < group.data() + group.size();
}

bool TilePipes::is_stored_by_tma(size_t number) const {
  return std::ranges::any_of(schedule_.stages,
                             [&](const Stage& stage) { return stage.is_tile_store() && stage.reads_from(number); });
}

void TilePipes::in_loops(std::span<const LoopId> loops, const std::function<void()>& body) const {
  if (loops.empty()) return body();
  in_loop_(loops[0], [&] { in_loops(loops.subspan(1), body); });
}

void TilePipes::wait_until_full(size_t number) {
  const Ring& ring = *schedule_.stages[number].ring;
  builder_.add(Mbarrier{Sync::Wait, pipes_[number].full, ring.slot, digit(ring.trip, ring.slots, 2)});
}

void TilePipes::before(Stages group, size_t depth, Body& body) {
  const auto has_trips = [&](LoopId id) { return schedule_.loops[id].has_trips(); };
  for (size_t number = 0; number < pipes_.size(); ++number) {
    const Stage& stage = schedule_.stages[number];
    if (stage.is_tile_load()) {
      const size_t reader = pipes_[number].first_reader;
      if (stage.scope == depth && reader != number && contains(group, reader)) wait_until_full(number);
    } else if (!contains(group, number)) {
      continue;
    } else if (stage.is_tile_store()) {
      // What a load has brought needs no fence, since its mbarrier orders it.
      const size_t source = stage.reads.at(0).stage;
      if (source < body.fenced || schedule_.stages[source].tile ||
          common_loops_of(stage, schedule_.stages[source]) != depth)
        continue;
      builder_.add(ProxyFence{});
      meet();
      body.fenced = group.data() - schedule_.stages.data();
    } else if (stage.scope == depth && !body.has_drained_stores && is_stored_by_tma(number) &&
               std::ranges::any_of(std::span(stage.loops).first(depth), has_trips)) {
      builder_.add(WaitGroup{store_queue_, 0});
      meet();
      body.has_drained_stores = true;
    }
  }
}

void TilePipes::after(Stages group, size_t depth) {
  bool has_fenced = false;
  for (size_t number = 0; number < pipes_.size(); ++number) {
    const Stage& stage = schedule_.stages[number];
    const Pipe& pipe = pipes_[number];
    if (!stage.is_tile_load() || stage.scope != depth || !contains(group, pipe.last_reader)) continue;
    if (pipe.last_reader == number) wait_until_full(number);
    if (pipe.empty < 0) continue;
    if (is_stored_by_tma(number)) builder_.add(WaitGroup{store_queue_, 0});
    if (!std::exchange(has_fenced, true)) builder_.add(ProxyFence{});
    builder_.add(Mbarrier{Sync::Arrive, pipe.empty, stage.ring->slot});
  }
}

/// They start once the trip `lead` before has been read. On a new mbarrier, that wait passes.
void TilePipes::issue_loads(size_t number, const Stage& stage, const Index& trip, int64_t lead) {
  const Pipe& pipe = pipes_[number];
  const Ring& ring = *stage.ring;
  const TileCopy& tile = *stage.tile;
  if (pipe.empty >= 0) {
    const Index read = trip + (ring.slots - lead);
    builder_.add(Mbarrier{Sync::Wait, pipe.empty, read % ring.slots, digit(read + ring.slots, ring.slots, 2)});
  }
  std::function<void()> issue = [&] {
    in_loops(std::span(stage.loops).subspan(stage.scope), [&] {
      builder_.guard(tile.is_inside, [&] {
        builder_.add(Mbarrier{Sync::AddBytes, pipe.full, ring.slot, tile.map.box_elements() * tile.map.element_bytes});
        builder_.add(TensorCopy{pipe.map, tile.corner, pipe.shared, tile.offset, pipe.full, ring.slot});
      });
    });
  };
  // The one loader stands in for each thread that would issue.
  for (const ParallelType type : ring.is_specialized ? issuing_indices(stage) : std::vector<ParallelType>()) {
    issue = [this, type, inner = issue] {
      builder_.loop(format_as(type), schedule_.extent(type), LoopKind::Serial, [&](const Index&) { inner(); });
    };
  }
  issue();
  builder_.add(Mbarrier{Sync::Arrive, pipe.full, ring.slot});
}

void TilePipes::fill(size_t number, const Stage& stage, const Index& trip) {
  builder_.guard(stage.storages[0].is_writer, [&] { issue_loads(number, stage, trip, stage.ring->slots); });
}

void TilePipes::store(size_t number) {
  const Stage& stage = schedule_.stages[number];
  const TileCopy& tile = *stage.tile;
  const Pipe& pipe = pipes_[number];
  builder_.guard(stage.storages[0].is_writer & tile.is_inside, [&] {
    const TensorMap::Dimension& row = tile.map.dimensions[0];
    const Number whole = Number::dynamic(row.size - tail_of(tile));
    builder_.guard(tail_of(tile) == 0 ? Condition() : Condition::below(tile.corner[0], whole), [&] {
      builder_.add(TensorStore{pipe.map, tile.corner, pipe.shared, tile.offset, store_queue_});
      builder_.add(CommitGroup{store_queue_});
    });
    if (tail_of(tile) == 0) return;
    builder_.guard(Condition::at_least(tile.corner[0] + row.box, Number::dynamic(row.size)), [&] {
      builder_.loop("tail", Number::dynamic(tail_of(tile)), LoopKind::Serial, [&](const Index& tail) {
        const Value element = builder_.load(pipe.shared, tile.offset + tail + whole - tile.corner[0]);
        builder_.add(Store{builder_.tensor(tile.node, true), tail + whole, element});
      });
    });
  });
}

/// The loader keeps the order in which the others need its loads, so it never waits for a slot that they cannot free.
void TilePipes::load_for_others(std::span<const size_t> numbers, size_t depth) {
  while (!numbers.empty()) {
    const Stage& first = schedule_.stages[numbers[0]];
    size_t count = 1;
    if (first.scope == depth) {
      builder_.add(Let{format_as(first.ring->slot.as_symbol()), index_value(first.ring->trip % first.ring->slots)});
      issue_loads(numbers[0], first, first.ring->trip, first.ring->distance + 1);
    } else {
      while (count < numbers.size() && common_loops_of(first, schedule_.stages[numbers[count]]) > depth) ++count;
      in_loop_(first.loops[depth], [&] { load_for_others(numbers.first(count), depth + 1); });
    }
    numbers = numbers.subspan(count);
  }
}

void TilePipes::run_loader() {
  std::vector<size_t> numbers;
  for (size_t number = 0; number < pipes_.size(); ++number) {
    const std::optional<Ring>& ring = schedule_.stages[number].ring;
    if (ring && ring->is_specialized) numbers.push_back(number);
  }
  load_for_others(numbers, 0);
}

}  // namespace nvfuser::kir
