#include <algorithm>

#include "graph/op_names.h"
#include "lower/all_reduce.h"
#include "lower/emitter.h"
#include "lower/lower.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

using enum ParallelType;
using Place = Storage::Place;

class ScheduleLowering {
 public:
  ScheduleLowering(const Graph& graph, const Schedule& schedule)
      : graph_(graph), schedule_(schedule), builder_(graph), buffers_(schedule.stages.size()) {}

  Kernel lower() && {
    const Index thread = builder_.let_builtin("thread", "threadIdx.x", schedule_.threads());
    for (const ParallelType type : {TIDx, TIDy, TIDz}) {
      builder_.let_index(format_as(type), digit(thread, schedule_.thread_stride(type), schedule_.extent(type)));
    }
    for (const auto& [type, builtin] : {std::pair(BIDx, "blockIdx.x"), {BIDy, "blockIdx.y"}, {BIDz, "blockIdx.z"}}) {
      if (schedule_.extent(type) > 1) builder_.let_builtin(format_as(type), builtin, schedule_.extent(type));
    }
    write_stages(schedule_.stages, 0);
    const LaunchShape launch{.grid = {schedule_.extent(BIDx), schedule_.extent(BIDy), schedule_.extent(BIDz)},
                             .threads = schedule_.threads(),
                             .uses_dependent_launch = schedule_.uses_dependent_launch,
                             .block_yz = {schedule_.extent(TIDy), schedule_.extent(TIDz)}};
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

  Buffers& buffers_of(const Stage& stage) { return buffers_[&stage - schedule_.stages.data()]; }

  void in_loop(LoopId id, const std::function<void()>& body) {
    const ScheduledLoop& loop = schedule_.loops[id];
    if (loop.extent == 1 || (loop.type != Serial && loop.type != Unroll)) return body();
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
    while (!stages.empty()) {
      const bool is_innermost = depth == stages[0].loops.size();
      const auto is_outside = [&](const Stage& stage) {
        return is_innermost || depth == stage.loops.size() || stage.loops[depth] != stages[0].loops[depth];
      };
      const Stages group(stages.begin(), std::find_if(stages.begin() + 1, stages.end(), is_outside));
      for (const Stage& stage : group) declare(stage, depth);
      if (is_innermost) {
        compute(group[0]);
      } else {
        in_loop(group[0].loops[depth], [&] { write_stages(group, depth + 1); });
      }
      for (const Stage& stage : group) {
        if (stage.accumulators && stage.accumulators->depth == depth) finish_reduction(stage);
      }
      stages = stages.subspan(group.size());
    }
  }

  void declare(const Stage& stage, size_t depth) {
    const Node& node = graph_[stage.node];
    const std::string name = fmt::format("T{}", node.tensor_name);
    for (const Storage& storage : depth == stage.scope ? stage.storages : std::vector<Storage>()) {
      BufferId id = 0;
      if (storage.place == Place::Registers) {
        id = builder_.local(name, node.dtype, storage.elements, dataTypeSize(node.dtype) < 4);
      } else if (storage.place == Place::Shared) {
        id = builder_.scratch(name, node.dtype, storage.elements, storage.is_exchanged ? Space::Block : Space::Staged);
        builder_.buffer(id).node = stage.node;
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
    return builder_.load(buffers_[read->second.stage].storages[0], read->second.offset.substitute(gathered));
  }

  void load_vector(const Stage& stage, ValueId id, BufferId registers, const Index& slot) {
    for_elements(schedule_.vector_loop_of(stage.loops), LoopKind::Vector, stage.computes & stage.flow[id].when,
                 [&] { builder_.add(Store{registers, slot, load(stage, id, {})}); });
  }

  void compute(const Stage& stage) {
    if (stage.flow.writes.empty()) return;
    const ScheduledLoop* vector_loop = schedule_.vector_loop_of(stage.loops);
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
  std::vector<Buffers> buffers_;
};

}  // namespace

Kernel lower(const Graph& graph, const Schedule& schedule) { return ScheduleLowering(graph, schedule).lower(); }

}  // namespace nvfuser::kir
