#include "plan/staging.h"

#include <algorithm>

#include "plan/traffic.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// The loads that every pass makes anew. With one pass, plain loads are quicker.
std::vector<ValueId> repeated_loads(const Workload& work) {
  const std::vector<std::vector<ValueId>> passes = work.passes();
  std::vector<size_t> passes_using(work.flow.size());
  for (const std::vector<ValueId>& pass : passes) {
    for (const ValueId id : work.element_loads(pass)) ++passes_using[id];
  }
  std::vector<ValueId> loads;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& value = work.flow[id];
    if (passes_using[id] < std::max<size_t>(passes.size(), 2) || !value.gathered.empty() || work.tables.contains(id))
      continue;
    if (value.when.is_true() && (work.variations[id].by_row || work.rows == 1)) loads.push_back(id);
  }
  return loads;
}

}  // namespace

std::vector<ValueId> stageable_loads(const Graph& graph, const Workload& work, const Choices& choices) {
  constexpr int64_t kLeastCopyBytes = 4;
  const Traffic traffic(graph, work);
  const std::optional<Index> peeled_for = choices.peels ? traffic.misaligned_rows() : std::nullopt;
  std::vector<ValueId> loads = repeated_loads(work);
  std::erase_if(loads, [&](ValueId id) {
    const int64_t bytes = dataTypeSize(work.flow[id].dtype) * choices.rows.vector_width * choices.columns.vector_width;
    return bytes < kLeastCopyBytes || bytes > Node::kVectorBytes ||
           !traffic.is_aligned_stream(id, choices.rows.vector_width, choices.columns.vector_width, peeled_for);
  });
  return loads;
}

std::vector<ValueId> prefetchable_loads(const Graph& graph, const Workload& work) {
  std::vector<ValueId> loads;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const Flow& value = work.flow[id];
    if (value.kind != FlowKind::Load || !value.gathered.empty() || !value.when.is_true() || work.tables.contains(id))
      continue;
    const Variation& varies = work.variations[id];
    const int64_t places = (varies.by_row ? work.rows : Traced(1)) * (varies.by_column ? work.columns : Traced(1));
    const auto covers_it = [&](ValueId other) {
      return work.flow[other].node == value.node && places >= graph[value.node].elements();
    };
    if (places <= 2 * graph[value.node].elements() && std::ranges::none_of(loads, covers_it)) loads.push_back(id);
  }
  return loads;
}

int64_t staged_tile_bytes(const Workload& work, const Choices& choices, std::span<const ValueId> loads) {
  const auto with_idle = [](const Tiling& tiling) { return tiling.vector_width * tiling.threads * tiling.unroll; };
  int64_t bytes = 0;
  for (const ValueId id : loads)
    bytes += dataTypeSize(work.flow[id].dtype) * with_idle(choices.rows) * with_idle(choices.columns);
  return bytes;
}

void choose_stages(Choices& choices, const Graph& graph, const Workload& work, const Target& target,
                   int64_t used_bytes) {
  if (choices.is_persistent || !target.has_async_copies()) return;
  const int64_t tile_bytes = staged_tile_bytes(work, choices, stageable_loads(graph, work, choices));
  if (tile_bytes == 0) return;
  const int64_t blocks_per_sm = std::max<int64_t>(choices.blocks_per_sm, 1);
  const int64_t room = std::min((target.shared_bytes_for_each(blocks_per_sm) - used_bytes) / tile_bytes,
                                ceil_pow2(choices.column_iterations(work.columns)));
  if (room < 2) return;
  if (choices.split == Split::Grid) {
    // No tile outlasts a launch, so all the room goes to tiles that are on their way.
    choices.stages = std::min(room, 2 * fitted::kMostTilesAhead);
    choices.fills_sm = used_bytes + choices.stages * tile_bytes > target.shared_bytes_for_each(blocks_per_sm + 1);
    return;
  }
  const int64_t ahead =
      std::min(ceil_div(fitted::kStagedBytesInFlight, tile_bytes * blocks_per_sm), fitted::kMostTilesAhead);
  choices.stages = std::min(room, ahead + 1);
  choices.persistent_tiles = room - choices.stages;
}

}  // namespace nvfuser
