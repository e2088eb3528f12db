#include <algorithm>

#include "plan/workload.h"

namespace nvfuser {
namespace {

/// Work for each element that is worth extra registers to avoid.
constexpr int64_t kDear = 24;

int64_t cost_of(const Graph& graph, const Flow& value) {
  if (value.kind != FlowKind::Apply || graph[value.node].kind == NodeKind::Cast) return 0;
  const std::string_view name = name_of(graph[value.node]);
  if (name.starts_with("random_")) return kDear;
  return graph[value.node].op->result == Result::Floating ? 10 : 1;  // the functions of the maths library
}

}  // namespace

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
  if (cost < (extra_bytes > 0 ? kDear : 1)) return {};
  std::erase_if(kept, [&](ValueId id) { return work.flow[id].kind == FlowKind::Load; });  // those are held anyway
  return kept;
}

}  // namespace nvfuser
