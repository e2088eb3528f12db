#include <algorithm>

#include "plan/workload.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

int64_t cost_of(const Graph& graph, const Flow& value) {
  if (value.kind != FlowKind::Apply || graph[value.node].kind == NodeKind::Cast) return 0;
  if (graph[value.node].has(Trait::Random)) return fitted::kExpensiveValue;
  return graph[value.node].op()->result == Result::Floating ? fitted::kMathFunctionCost : 1;
}

/// `passes` starts with the one in question.
std::vector<ValueId> worth_keeping(const Graph& graph, const Workload& work,
                                   std::span<const std::vector<ValueId>> passes,
                                   const std::function<bool(ValueId)>& is_held) {
  const auto stops = [&](ValueId id) { return is_held(id) || !work.variations[id].by_column; };
  std::vector<bool> is_computed_now(work.flow.size());
  for (const ValueId id : work.backward_slice(passes.front(), stops)) is_computed_now[id] = !stops(id);
  std::vector<ValueId> later;
  for (const std::vector<ValueId>& pass : passes.subspan(1)) later.insert(later.end(), pass.begin(), pass.end());
  std::vector<ValueId> kept = work.backward_slice(later, [&](ValueId id) { return stops(id) || is_computed_now[id]; });
  std::erase_if(kept, [&](ValueId id) { return !is_computed_now[id]; });

  int64_t extra_bytes = 0;
  int64_t cost = 0;
  for (const ValueId id : kept) extra_bytes += dataTypeSize(work.flow[id].dtype);
  for (const ValueId id : work.backward_slice(kept, stops)) {
    if (!work.variations[id].by_column) continue;
    if (is_held(id) || work.flow[id].kind == FlowKind::Load) {
      extra_bytes -= dataTypeSize(work.flow[id].dtype);
    } else {
      cost += cost_of(graph, work.flow[id]);
    }
  }
  if (cost < (extra_bytes > 0 ? fitted::kExpensiveValue : 1)) return {};
  std::erase_if(kept, [&](ValueId id) { return work.flow[id].kind == FlowKind::Load; });  // those are held anyway
  return kept;
}

}  // namespace

std::vector<std::vector<ValueId>> values_to_keep(const Graph& graph, const Workload& work) {
  const std::vector<std::vector<ValueId>> passes = work.passes();
  std::vector<std::vector<ValueId>> kept(passes.size());
  std::vector<bool> is_held(work.flow.size());
  const auto is_at_hand = [&](ValueId id) {
    return is_held[id] || (work.variations[id].by_row && !work.variations[id].by_column);
  };
  for (int phase = 0; phase + 1 < std::ssize(passes); ++phase) {
    const auto is_due = [&](const OnlineSoftmax& softmax) {
      return work.variations[softmax.maximum].phase == phase + 1;
    };
    if (std::ranges::none_of(work.softmaxes, is_due))
      kept[phase] =
          worth_keeping(graph, work, std::span(passes).subspan(phase), [&](ValueId id) { return is_held[id]; });
    // A pass also leaves its loads in registers, but for those that it makes one vector at a time.
    std::vector<ValueId> computed = work.backward_slice(passes[phase], is_at_hand);
    std::erase_if(computed, is_at_hand);
    const bool gathers =
        std::ranges::any_of(computed, [&](ValueId id) { return work.flow[id].kind == FlowKind::CheckedIndex; });
    for (const ValueId id : computed)
      is_held[id] = work.flow[id].kind == FlowKind::Load && (gathers || !work.is_shared_by_rows(id));
    for (const ValueId id : kept[phase]) is_held[id] = true;
  }
  return kept;
}

}  // namespace nvfuser
