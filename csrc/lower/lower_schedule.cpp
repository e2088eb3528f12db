#include <algorithm>

#include "graph/op_names.h"
#include "lower/all_reduce.h"
#include "lower/emitter.h"
#include "lower/lower.h"
#include "lower/tile_pipes.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

using enum ParallelType;
using Place = Storage::Place;

/// The stage as it is at other positions of its loops.
Stage substituted(Stage stage, const Substitution& positions) {
  const auto move = [&](auto& expression) { expression = expression.substitute(positions); };
  for (Flow& value : stage.flow.values) {
    move(value.index);
    move(value.when);
  }
  move(stage.computes);
  move(stage.has_result);
  move(stage.ring->slot);
  for (Storage& storage : stage.storages) move(storage.offset);
  for (auto& [value, read] : stage.reads) move(read.offset);
  if (stage.matrices) move(stage.matrices->row);
  if (stage.tile) {
    for (Index& coordinate : stage.tile->corner) move(coordinate);
    move(stage.tile->offset);
    move(stage.tile->is_inside);
  }
  return stage;
}

class ScheduleLowering {
 public:
  ScheduleLowering(const Graph& graph, const Schedule& schedule)
      : graph_(graph),
        schedule_(schedule),
        builder_(graph),
        pipes_(builder_, schedule, [this](LoopId id, const std::function<void()>& body) { in_loop(id, body); }) {}

  Kernel lower() && {
    const LaunchShape launch = launch_shape();
    const Index thread = builder_.let_builtin("thread", "threadIdx.x", launch.threads);
    if (!schedule_.loaders) name_thread_indices(thread);
    for (const auto& [type, builtin] : {std::pair(BIDx, "blockIdx.x"), {BIDy, "blockIdx.y"}, {BIDz, "blockIdx.z"}}) {
      if (schedule_.extent(type) > 1) builder_.let_builtin(format_as(type), builtin, schedule_.extent(type));
    }
    pipes_.set_up(thread, [&](size_t number) { return shared_buffer(schedule_.stages[number]); });
    if (schedule_.loaders) {
      split_roles(thread);
    } else {
      write_all_stages();
    }
    std::vector<NodeId> nodes;
    for (const Stage& stage : schedule_.stages) {
      nodes.push_back(stage.node);
      if (stage.accumulators) nodes.push_back(graph_[stage.node].operands[0]);  // it may be a copy of its reduction
      for (const Flow& value : stage.flow.values) {
        if (value.kind != FlowKind::Load) nodes.push_back(value.node);
      }
    }
    return std::move(builder_).finish(kernel_name("scheduled", graph_, std::move(nodes)), launch);
  }

 private:
  using Stages = std::span<const Stage>;

  struct Buffers {
    /// There is one for each storage.
    std::vector<BufferId> storages;
    Accumulator accumulator;
  };

  /// It goes by the node, which a copy of the stage shares.
  Buffers& buffers_of(const Stage& stage) { return buffers_[stage.node]; }
  size_t number_of(const Stage& stage) const { return &stage - schedule_.stages.data(); }

  LaunchShape launch_shape() const {
    const auto threads_along = [&](ParallelType type) {
      const int64_t own = schedule_.extent(type);
      const bool has_loaders = schedule_.loaders && schedule_.loaders->along == type;
      return own + (has_loaders ? Loaders::kThreads * own / schedule_.threads() : 0);
    };
    return {.grid = {schedule_.extent(BIDx), schedule_.extent(BIDy), schedule_.extent(BIDz)},
            .threads = threads_along(TIDx) * threads_along(TIDy) * threads_along(TIDz),
            .uses_dependent_launch = schedule_.uses_dependent_launch,
            // The compiler ignores setmaxnreg unless the count at launch is fixed.
            .blocks_per_sm = schedule_.loaders && schedule_.loaders->registers ? 1 : 0,
            .block_yz = {threads_along(TIDy), threads_along(TIDz)}};
  }

  void name_thread_indices(const Index& thread) {
    for (const ParallelType type : {TIDx, TIDy, TIDz}) {
      builder_.let_index(format_as(type), digit(thread, schedule_.thread_stride(type), schedule_.extent(type)));
    }
  }

  void write_all_stages() {
    pipes_.begin();
    write_stages(schedule_.stages, 0);
    pipes_.end();
  }

  void split_roles(const Index& thread) {
    const int64_t at_launch = schedule_.loaders->registers_at_launch;
    const auto [loading, computing] = schedule_.loaders->registers.value_or(std::pair(at_launch, at_launch));
    const auto set_registers = [&](int64_t count) {
      if (count != at_launch) builder_.add(SetRegisters{at_launch, count});
    };
    const auto compute = [&, count = computing] {
      set_registers(count);
      name_thread_indices(Index::symbol(thread.as_symbol(), {0, schedule_.threads() - 1}));
      write_all_stages();
    };
    const auto load = [&, count = loading] {
      set_registers(count);
      builder_.guard(Condition::below(thread, schedule_.threads() + 1), [&] { pipes_.run_loader(); });
    };
    builder_.split_roles(Condition::below(thread, schedule_.threads()), compute, load, schedule_.threads());
  }

  void in_loop(LoopId id, const std::function<void()>& body) {
    const ScheduledLoop& loop = schedule_.loops[id];
    if (!loop.has_trips()) return body();
    builder_.loop(loop.position.as_symbol(), loop.type == Unroll ? loop.extent.value : loop.extent,
                  loop.type == Unroll ? LoopKind::Unrolled : LoopKind::Serial, [&](const Index&) { body(); });
  }

  void in_loops(std::span<const LoopId> loops, const std::function<void()>& body) {
    if (loops.empty()) return body();
    in_loop(loops[0], [&] { in_loops(loops.subspan(1), body); });
  }

  /// Each access in a vectorized loop gets a copy of that loop.
  void for_elements(const ScheduledLoop* vector_loop, LoopKind kind, const Condition& where,
                    const std::function<void()>& body) {
    if (!vector_loop) return builder_.guard(where, body);
    builder_.loop(vector_loop->position.as_symbol(), vector_loop->extent.value, kind,
                  [&](const Index&) { builder_.guard(where, body); });
  }

  /// The stages have their first `depth` loops in common, and those are open.
  void write_stages(Stages stages, size_t depth) {
    for (TilePipes::Body body; !stages.empty();) {
      const bool is_innermost = depth == stages[0].loops.size();
      const auto is_outside = [&](const Stage& stage) {
        return is_innermost || depth == stage.loops.size() || stage.loops[depth] != stages[0].loops[depth];
      };
      const Stages group(stages.begin(), std::find_if(stages.begin() + 1, stages.end(), is_outside));
      for (const Stage& stage : group) declare(stage, depth);
      pipes_.before(group, depth, body);
      for (const Stage& stage : group) {
        if (stage.ring && stage.ring->depth == depth) fill_first_slots(stage);
      }
      if (group[0].ring && group[0].scope == depth) {
        turn_ring(group[0]);
      } else if (is_innermost) {
        compute(group[0]);
      } else {
        in_loop(group[0].loops[depth], [&] { write_stages(group, depth + 1); });
      }
      pipes_.after(group, depth);
      for (const Stage& stage : group) {
        if (stage.accumulators && stage.accumulators->depth == depth) finish_reduction(stage);
      }
      stages = stages.subspan(group.size());
    }
  }

  /// Fills the slot of a trip, if there is such a trip.
  void fill_ahead(const Stage& stage, const Index& trip) {
    const Ring& ring = *stage.ring;
    builder_.guard(Condition::below(trip, ring.trips), [&] {
      const Index ahead =
          ring.trips == 1 ? Index() : builder_.let_computed("ahead", index_value(trip), {0, ring.trips.value - 1});
      Substitution positions = {{ring.slot.as_symbol(), ahead % ring.slots}};
      Number inside = 1;
      for (size_t depth = stage.scope; depth-- > ring.depth;) {
        const ScheduledLoop& loop = schedule_.loops[stage.loops[depth]];
        if (!loop.has_trips()) continue;
        positions.emplace_back(loop.position.as_symbol(), digit(ahead, inside, loop.extent));
        inside = inside * loop.extent;
      }
      fill(number_of(stage), substituted(stage, positions), ahead);
    });
  }

  void fill(size_t number, const Stage& stage, const Index& trip) {
    if (stage.tile) return pipes_.fill(number, stage, trip);
    in_loops(std::span(stage.loops).subspan(stage.scope), [&] { compute(stage); });
  }

  void fill_first_slots(const Stage& stage) {
    if (stage.ring->is_specialized || stage.ring->distance == 0) return;
    builder_.loop("first_trip", stage.ring->distance, LoopKind::Serial,
                  [&](const Index& trip) { fill_ahead(stage, trip); });
  }

  /// Moves on to the slot that this trip reads, and fills another.
  void turn_ring(const Stage& stage) {
    const Ring& ring = *stage.ring;
    if (ring.slots > 1) builder_.add(Let{format_as(ring.slot.as_symbol()), index_value(ring.trip % ring.slots)});
    if (ring.is_specialized) return;
    if (ring.distance == 0) return fill(number_of(stage), stage, ring.trip);
    fill_ahead(stage, ring.trip + ring.distance);
  }

  std::string name_of(const Stage& stage) const { return fmt::format("T{}", graph_[stage.node].tensor_name); }

  BufferId shared_buffer(const Stage& stage) {
    std::vector<BufferId>& buffers = buffers_of(stage).storages;
    if (!buffers.empty()) return buffers[0];
    const Storage& storage = stage.storages[0];
    const Space space = stage.tile ? Space::Piped : storage.is_exchanged ? Space::Block : Space::Staged;
    const BufferId id = builder_.scratch(name_of(stage), graph_[stage.node].dtype, storage.elements, space);
    builder_.buffer(id).node = stage.node;
    builder_.buffer(id).alignment = storage.alignment;
    return buffers.emplace_back(id);
  }

  void declare(const Stage& stage, size_t depth) {
    const Node& node = graph_[stage.node];
    const bool has_storages = depth == (stage.ring ? stage.ring->depth : stage.scope) && !stage.tile;
    for (const Storage& storage : has_storages ? stage.storages : std::vector<Storage>()) {
      BufferId id = 0;
      if (storage.place == Place::Registers) {
        id = builder_.local(name_of(stage), node.dtype, storage.elements, dataTypeSize(node.dtype) < 4);
      } else if (storage.place == Place::Shared) {
        shared_buffer(stage);
        continue;
      } else {
        id = builder_.tensor(storage.node, true);
        builder_.buffer(id).is_read_by_block = storage.is_exchanged;
      }
      buffers_of(stage).storages.push_back(id);
    }
    if (stage.accumulators && stage.accumulators->depth == depth)
      buffers_of(stage).accumulator =
          declare_accumulator(builder_, *stage.accumulators->op, node.dtype, stage.accumulators->elements);
  }

  Value load(const Stage& stage, ValueId id, const Substitution& gathered) {
    const auto read = stage.reads.find(id);
    if (read == stage.reads.end())
      return builder_.load(builder_.tensor(stage.flow[id].node, false), stage.flow[id].index.substitute(gathered));
    return builder_.load(buffer_read(read->second), read->second.offset.substitute(gathered));
  }

  BufferId buffer_read(const Stage::Read& read) { return buffers_of(schedule_.stages[read.stage]).storages[0]; }

  void load_matrices(const Stage& stage, const ScheduledLoop& vector_loop) {
    const Substitution first = {{vector_loop.position.as_symbol(), 0}};
    const BufferId registers = buffers_of(stage).storages[0];
    builder_.buffer(registers).is_packed = true;
    const std::string text = fmt::format("load_matrices<{}, {}>({{0}}, &{{1}}.words[{{2}}])",
                                         vector_loop.extent.value / 2, stage.matrices->transposes);
    builder_.guard(stage.computes.substitute(first), [&] {
      builder_.add(Evaluate{
          call(text, DataType::Null,
               {builder_.whole(buffer_read(stage.reads.at(0)), false, stage.matrices->row),
                builder_.whole(registers, true), index_value(stage.storages[0].offset.substitute(first) / 2)})});
    });
  }

  void load_vector(const Stage& stage, ValueId id, BufferId registers, const Index& slot) {
    for_elements(schedule_.vector_loop_of(stage.loops), LoopKind::Vector, stage.computes & stage.flow[id].when,
                 [&] { builder_.add(Store{registers, slot, load(stage, id, {})}); });
  }

  void compute(const Stage& stage) {
    if (stage.flow.writes.empty()) return;
    if (stage.tile) return pipes_.store(number_of(stage));
    const ScheduledLoop* vector_loop = schedule_.vector_loop_of(stage.loops);
    if (stage.matrices) return load_matrices(stage, *vector_loop);
    if (!stage.accumulators && stage.flow.size() == 1 && !stage.vector_loads.empty() &&
        stage.storages.back().place == Place::Registers)
      return load_vector(stage, 0, buffers_of(stage).storages[0], stage.storages[0].offset);
    std::map<ValueId, BufferId> vectors;
    for (const ValueId id : stage.vector_loads) {
      const DataType dtype = stage.flow[id].dtype;
      vectors[id] = builder_.local("vector", dtype, vector_loop->extent.value, dataTypeSize(dtype) < 4);
      load_vector(stage, id, vectors[id], vector_loop->position);
    }
    const auto lookup = [&](Emitter& emitter, ValueId id) -> std::optional<Value> {
      const Flow& value = stage.flow[id];
      if (value.kind != FlowKind::Load) return std::nullopt;
      Value loaded = vectors.contains(id) ? builder_.load(vectors.at(id), vector_loop->position)
                                          : load(stage, id, emitter.point_for(id));
      if (!value.when.is_true()) {
        const Value zero = convert(constant(false, DataType::Bool), value.dtype);
        loaded = apply(op_named("where"), value.dtype, {test(emitter.condition_of(id)), loaded, zero});
      }
      return builder_.let("loaded", loaded);
    };
    const auto value = [&] {
      return Emitter(builder_, graph_, stage.flow, {}, lookup).value(stage.flow.writes[0].value);
    };
    if (!stage.accumulators) return store(stage, vector_loop, value);
    for_elements(vector_loop, LoopKind::Unrolled, stage.computes,
                 [&] { accumulate(builder_, buffers_of(stage).accumulator, stage.accumulators->slot, value()); });
  }

  void finish_reduction(const Stage& stage) {
    const Accumulator& accumulator = buffers_of(stage).accumulator;
    for (const ReductionGroup& group : stage.accumulators->groups) all_reduce(builder_, group, {&accumulator, 1});
    in_loops(stage.accumulators->kept_loops, [&] {
      store(stage, schedule_.vector_loop_of(stage.accumulators->kept_loops),
            [&] { return builder_.load(accumulator.buffer, stage.accumulators->slot); });
    });
  }

  void store(const Stage& stage, const ScheduledLoop* vector_loop, const std::function<Value()>& result) {
    const std::vector<BufferId>& buffers = buffers_of(stage).storages;
    // The first storage is the one that the most threads write.
    const Storage& first = stage.storages[0];
    const Condition is_needed = stage.has_result & first.is_writer;
    if (buffers.size() == 1 && (!vector_loop || first.place == Place::Registers)) {
      return for_elements(vector_loop, LoopKind::Unrolled, is_needed,
                          [&] { builder_.add(Store{buffers[0], first.offset, result()}); });
    }
    const Index element = vector_loop ? vector_loop->position : Index();
    const BufferId results =
        builder_.local("result", graph_[stage.node].dtype, vector_loop ? vector_loop->extent.value : Traced(1));
    for_elements(vector_loop, LoopKind::Unrolled, is_needed, [&] { builder_.add(Store{results, element, result()}); });
    for (size_t i = 0; const Storage& storage : stage.storages) {
      const Store copy{buffers[i++], storage.offset, builder_.load(results, element)};
      for_elements(vector_loop, LoopKind::Vector, stage.has_result & storage.is_writer, [&] { builder_.add(copy); });
    }
  }

  const Graph& graph_;
  const Schedule& schedule_;
  Builder builder_;
  TilePipes pipes_;
  std::map<NodeId, Buffers> buffers_;
};

}  // namespace

Kernel lower(const Graph& graph, const Schedule& schedule) { return ScheduleLowering(graph, schedule).lower(); }

}  // namespace nvfuser::kir
