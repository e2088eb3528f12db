#include <algorithm>

#include "compiler/pipeline.h"
#include "kernel/bank_conflicts.h"
#include "lower/lower.h"
#include "upstream/example_inputs.h"

namespace nvfuser {

std::unordered_map<TensorView*, std::pair<std::vector<int64_t>, std::vector<int64_t>>> Fusion::bankConflictInfo(
    const CompileParams& /*compile_params*/) const {
  const std::vector<TensorView*> tensors = allTvs();
  if (std::ranges::count(tensors, MemoryType::Shared, &TensorView::getMemoryType) == 0) return {};
  ScheduledFusion scheduled;
  example_arguments("bankConflictInfo", *this, [&](std::span<const Argument> arguments) {
    scheduled = read_schedule(*this, arguments, Target::usual());
  });
  std::map<int64_t, kir::ConflictWays> by_name;
  for (const auto& step : scheduled.steps) {
    const auto* schedule = std::get_if<Schedule>(&step);
    if (!schedule) continue;
    for (auto& [node, ways] : find_bank_conflicts(optimize_loops(kir::lower(scheduled.graph, *schedule)))) {
      kir::ConflictWays& all = by_name[scheduled.graph[node].tensor_name];
      all.reads.merge(ways.reads);
      all.writes.merge(ways.writes);
    }
  }
  decltype(bankConflictInfo()) found;
  for (const auto& [name, ways] : by_name) {
    found[*std::ranges::find(tensors, name, &TensorView::name)] = {{ways.reads.begin(), ways.reads.end()},
                                                                   {ways.writes.begin(), ways.writes.end()}};
  }
  return found;
}

}  // namespace nvfuser
