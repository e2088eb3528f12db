// One kernel's launch and loops, and what each stage computes in them.

#include "schedule/kernel_reader.h"

#include <algorithm>
#include <ranges>

#include "support/require.h"

namespace nvfuser {
namespace {

using enum ParallelType;

constexpr int64_t kMostUnrolled = 256;
constexpr int64_t kMostAccumulators = 1024;

void check_loop(const PlacedTensor& placed, size_t depth) {
  const ParallelType type = placed.types[depth];
  const int64_t extent = placed.extent(depth);
  NVF_REQUIRE((type != Unroll && type != Vectorize) || extent <= kMostUnrolled,
              "{} is {}, so its extent may be at most {}, but it is {}", placed.named(depth), type, kMostUnrolled,
              extent);
  if (!isParallelTypeThread(type)) return;
  const auto is_alike = [&](size_t other) { return placed.types[other] == type; };
  NVF_REQUIRE(std::ranges::count_if(placed.path.depths, is_alike) == 1, "{} is not the only one bound to {}",
              placed.named(depth), type);
  NVF_REQUIRE(extent < (type == BIDx ? int64_t{1} << 31 : 65536), "{} has extent {}, too many for {}",
              placed.named(depth), extent, type);
}

void size_launch(Schedule& schedule, std::span<const StageDraft> drafts, const Target& target) {
  std::map<ParallelType, std::string> widest;
  for (const StageDraft& draft : drafts) {
    const PlacedTensor& placed = draft.placed;
    for (const size_t depth : placed.path.depths) {
      check_loop(placed, depth);
      const ParallelType type = placed.types[depth];
      if (isParallelTypeThreadDim(type) && placed.reduces(depth)) schedule.exchangers.push_back(placed.named(depth));
      if (!isParallelTypeThread(type) || placed.extent(depth) <= schedule.extent(type)) continue;
      schedule.launch[type] = placed.extent(depth);
      if (isParallelTypeThreadDim(type))
        widest[type] = fmt::format("{} takes {} of {}", placed.named(depth), placed.extent(depth), type);
    }
  }
  const bool shuffles = !schedule.exchangers.empty();
  int64_t threads = 1;
  std::vector<std::string> takers;
  for (const auto& [type, taker] : widest) {
    if (shuffles) schedule.launch[type] = ceil_pow2(schedule.extent(type));
    threads *= schedule.extent(type);
    takers.push_back(taker);
  }
  NVF_REQUIRE(threads <= target.threads_per_block, "the schedule needs {} threads in a block{}, but the GPU has {}: {}",
              threads, shuffles ? ", with each index padded to a power of two for a reduction" : "",
              target.threads_per_block, fmt::join(takers, "; "));
  if (shuffles && threads < kWarp) schedule.launch[TIDx] = schedule.extent(TIDx) * kWarp / threads;
}

void size_loops(Schedule& schedule, std::span<const StageDraft> drafts) {
  for (const StageDraft& draft : drafts) {
    const PlacedTensor& placed = draft.placed;
    for (size_t depth = 0; depth < placed.types.size(); ++depth) {
      const LoopId id = placed.path.loops[depth];
      if (id >= std::ssize(schedule.loops)) schedule.loops.resize(id + 1);
      ScheduledLoop& loop = schedule.loops[id];
      if (placed.extent(depth) <= loop.extent.value) continue;
      loop.type = placed.types[depth];
      loop.extent = placed.nest.extent(placed.nest.loops()[depth]);
      loop.position = isParallelTypeThread(loop.type) ? schedule.position(loop.type)
                                                      : Index::counter(fmt::format("i{}", id), loop.extent.value);
    }
  }
}

Accumulators accumulators_of(const Schedule& schedule, const PlacedTensor& placed) {
  Accumulators accumulators{&reduction_named(placed.tensor->definition()->opName()), placed.path.outside_reduction};
  for (size_t depth = accumulators.depth; depth < placed.types.size(); ++depth) {
    const ParallelType type = placed.types[depth];
    if (placed.reduces(depth) && isParallelTypeThreadDim(type))
      accumulators.groups.push_back({schedule.thread_stride(type), schedule.extent(type), schedule.threads()});
    if (placed.reduces(depth) || isParallelTypeThread(type) || placed.extent(depth) == 1) continue;
    accumulators.kept_loops.push_back(placed.path.loops[depth]);
    accumulators.slot = accumulators.slot * placed.extent(depth) + schedule.loops[placed.path.loops[depth]].position;
    accumulators.elements *= placed.extent(depth);
    NVF_REQUIRE(
        accumulators.elements <= kMostAccumulators,
        "{} is inside a reduced loop, so each thread would hold over {} accumulators; parallelize or reorder it",
        placed.named(depth), kMostAccumulators);
  }
  for (ReductionGroup& group : accumulators.groups) {
    group.accumulators = accumulators.elements;
    group.regroups = group.gains_by_regrouping();
  }
  return accumulators;
}

Stage read_stage(const Schedule& schedule, const Graph& graph, StageDraft& draft, const std::vector<bool>& is_loaded) {
  const PlacedTensor& placed = draft.placed;
  std::vector<Index> positions;
  for (const LoopId loop : placed.path.loops) positions.push_back(schedule.loops[loop].position);
  draft.point = placed.nest.backward(positions);
  for (size_t depth = 0; depth < positions.size(); ++depth) {
    if (placed.reduces(depth)) positions[depth] = 0;
  }
  draft.result_point = placed.nest.backward(positions);
  Stage stage{.node = placed.node,
              .loops = placed.path.loops,
              .scope = placed.path.scope,
              .computes = draft.point.in_root,
              .has_result = draft.result_point.in_logical};
  if (graph[placed.evaluated].elements() > 0) {
    const Anchor anchor{placed.evaluated, placed.nest.root_coordinates(draft.point)};
    stage.flow = evaluate(graph, {&anchor, 1}, is_loaded);
    const Anchor anywhere{placed.evaluated, coordinates_of(graph[placed.evaluated].shape)};
    draft.general_flow = evaluate(graph, {&anywhere, 1}, is_loaded);
  }
  if (!is_reduction(*placed.tensor)) return stage;
  stage.accumulators = accumulators_of(schedule, placed);
  // It may share a loop in which it has no extent, and must not count its operand again in each iteration.
  for (size_t depth = placed.path.outside_reduction; depth < positions.size(); ++depth) {
    if (placed.extent(depth) == 1 && !isParallelTypeThread(placed.types[depth]))
      stage.computes &= Condition::below(schedule.loops[stage.loops[depth]].position, 1);
  }
  return stage;
}

/// An array stays in registers only if every index into it is a constant.
void unroll_around_registers(Schedule& schedule) {
  constexpr int64_t kMostRegisters = 256;
  constexpr int64_t kMostCopies = 1024;
  const auto has_room = [&](LoopId id) {
    return std::ranges::all_of(schedule.stages, [&](const Stage& stage) {
      int64_t room = kMostCopies;
      for (const LoopId each : stage.loops) {
        const ScheduledLoop& loop = schedule.loops[each];
        if (each == id || loop.type == Unroll || loop.type == Vectorize) room /= loop.extent.value;
      }
      return room > 0 || std::ranges::count(stage.loops, id) == 0;
    });
  };
  const auto unroll = [&](const Stage& stage, const Index& offset, int64_t elements) {
    for (const LoopId id : stage.loops | std::views::reverse) {
      ScheduledLoop& loop = schedule.loops[id];
      if (loop.type == Serial && loop.extent != 1 && offset.scale_of(loop.position.as_symbol()) != 0 &&
          std::max<int64_t>(elements, loop.extent.value) <= kMostRegisters && has_room(id))
        loop.type = Unroll;
    }
  };
  for (const Stage& stage : schedule.stages) {
    if (stage.accumulators) unroll(stage, stage.accumulators->slot, stage.accumulators->elements);
    for (const Storage& storage : stage.storages) {
      if (storage.place == Storage::Place::Registers) unroll(stage, storage.offset, storage.elements);
    }
    for (const auto& [value, read] : stage.reads) {
      const Storage& storage = schedule.stages[read.stage].storages[0];
      if (storage.place == Storage::Place::Registers) unroll(stage, read.offset, storage.elements);
    }
  }
}

}  // namespace

std::string PlacedTensor::named(size_t depth) const {
  return fmt::format("{}: axis {}", tensor->toString(), axis_at(depth));
}

Schedule read_kernel(const Graph& graph, std::vector<StageDraft> drafts, const std::vector<bool>& is_loaded,
                     const Target& target) {
  Schedule schedule{.uses_dependent_launch = target.has_dependent_launch()};
  for (const StageDraft& draft : drafts) check_tile_loops(draft.placed);
  size_launch(schedule, drafts, target);
  size_loops(schedule, drafts);
  for (StageDraft& draft : drafts) schedule.stages.push_back(read_stage(schedule, graph, draft, is_loaded));
  place_results(schedule, graph, drafts, target);
  check_vectors(schedule, graph, drafts);
  read_tile_copies(schedule, graph, drafts, target);
  read_rings(schedule, drafts, target);
  read_matrix_loads(schedule, drafts, target);
  check_shared_memory(schedule, drafts, target);
  unroll_around_registers(schedule);
  return schedule;
}

}  // namespace nvfuser
