#include <algorithm>

#include "ir/require.h"
#include "kernel/all_reduce.h"
#include "kernel/emitter.h"
#include "kernel/lower.h"

namespace nvfuser::kir {
namespace {

using enum ParallelType;

class ScheduleLowering {
 public:
  ScheduleLowering(const Graph& graph, const Schedule& schedule)
      : graph_(graph), schedule_(schedule), builder_(graph) {}

  Kernel lower() && {
    const Index thread = builder_.let_builtin("thread", "threadIdx.x", threads());
    for (const ParallelType type : {TIDx, TIDy, TIDz}) {
      builder_.let_index(format_as(type), digit(thread, thread_stride(type), schedule_.extent(type)));
    }
    for (const auto& [type, builtin] : {std::pair(BIDx, "blockIdx.x"), {BIDy, "blockIdx.y"}, {BIDz, "blockIdx.z"}}) {
      if (schedule_.extent(type) > 1) builder_.let_builtin(format_as(type), builtin, schedule_.extent(type));
    }
    for (const Stage& stage : schedule_.stages) {
      if (graph_[stage.node].kind == NodeKind::Reduce) reduce(stage);
      if (stage.is_output) write(stage);
    }
    const LaunchShape launch{.grid = {schedule_.extent(BIDx), schedule_.extent(BIDy), schedule_.extent(BIDz)},
                             .threads = threads(),
                             .block_yz = {schedule_.extent(TIDy), schedule_.extent(TIDz)}};
    return std::move(builder_).finish("nvfuser_scheduled", launch);
  }

 private:
  int64_t thread_stride(ParallelType type) const {
    return (type > TIDx ? schedule_.extent(TIDx) : 1) * (type > TIDy ? schedule_.extent(TIDy) : 1);
  }
  int64_t threads() const { return thread_stride(TIDz) * schedule_.extent(TIDz); }

  /// Runs `body` inside the stage's serial loops, with or without the reduced ones.
  void nest(std::span<const ScheduledAxis> axes, bool with_reduced, const std::function<void()>& body) {
    if (axes.empty()) return body();
    const ScheduledAxis& axis = axes.front();
    const auto inner = [&](const Index&) { nest(axes.subspan(1), with_reduced, body); };
    if (is_launch_index(axis.type) || axis.extent == 1 || (axis.is_reduced && !with_reduced)) return inner(0);
    if (axis.type == Serial)
      return builder_.loop(axis.position.name(), Number::dynamic(axis.extent), LoopKind::Serial, inner);
    builder_.loop(axis.position.name(), axis.extent, axis.type == Vectorize ? LoopKind::Vector : LoopKind::Unrolled,
                  inner);
  }

  Emitter emitter_for(const Stage& stage) {
    return {builder_, graph_, stage.flow, {}, [&](Emitter& emitter, ValueId id) -> std::optional<Value> {
              const Flow& value = stage.flow[id];
              if (value.kind != FlowKind::Load) return std::nullopt;
              const auto held = stage.read_slots.find(id);
              Value loaded =
                  held == stage.read_slots.end()
                      ? builder_.load(builder_.tensor(value.node, false), emitter.index_of(id))
                      : builder_.load(totals_.at(value.node), held->second.substitute(emitter.point_for(id)));
              if (!value.when.is_true()) {
                const Value zero = convert(constant(false, DataType::Bool), value.dtype);
                loaded = apply(op_named("where"), value.dtype, {test(emitter.condition_of(id)), loaded, zero});
              }
              return builder_.let("loaded", loaded);
            }};
  }

  void reduce(const Stage& stage) {
    const Node& node = graph_[stage.node];
    const Accumulator total = declare_accumulator(builder_, *node.op, node.dtype, stage.held_elements);
    nest(stage.axes, true, [&] {
      builder_.guard(stage.inside, [&] {
        const ValueId operand = stage.flow[stage.flow.writes[0].value].operands[0];
        accumulate(builder_, total, stage.held_slot, emitter_for(stage).value(operand));
      });
    });
    for (const ScheduledAxis& axis : stage.axes) {
      if (!axis.is_reduced || !is_thread_index(axis.type)) continue;
      all_reduce(builder_, {thread_stride(axis.type), schedule_.extent(axis.type), threads()}, {&total, 1});
    }
    totals_[stage.node] = total.buffer;
  }

  /// Where several threads hold one element, the first writes it.
  Condition is_writer(const Stage& stage) const {
    Substitution at_start;
    for (const ScheduledAxis& axis : stage.axes) {
      if (axis.is_reduced && !axis.position.is_constant()) at_start.emplace_back(axis.position.name(), 0);
    }
    Condition writes = stage.inside.substitute(at_start);
    for (const auto& entry : schedule_.launch) {
      const auto is_own = [&](const ScheduledAxis& axis) { return axis.type == entry.first && !axis.is_reduced; };
      if (std::ranges::none_of(stage.axes, is_own)) writes &= Condition::below(schedule_.position(entry.first), 1);
    }
    return writes;
  }

  void write(const Stage& stage) {
    const Write& result = stage.flow.writes[0];
    const auto total = totals_.find(stage.node);
    nest(stage.axes, false, [&] {
      builder_.guard(is_writer(stage), [&] {
        const Value value = total == totals_.end() ? emitter_for(stage).value(result.value)
                                                   : builder_.load(total->second, stage.held_slot);
        builder_.add(Store{builder_.tensor(stage.node, true), result.offset, value});
      });
    });
  }

  const Graph& graph_;
  const Schedule& schedule_;
  Builder builder_;
  std::map<NodeId, BufferId> totals_;
};

}  // namespace

Kernel lower(const Graph& graph, const Schedule& schedule) { return ScheduleLowering(graph, schedule).lower(); }

}  // namespace nvfuser::kir
