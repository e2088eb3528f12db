#include "plan/staging.h"

#include <algorithm>

#include "plan/traffic.h"

namespace nvfuser {
namespace {

constexpr int64_t kLeastCopyBytes = 4;
constexpr int64_t kBytesInFlightForEachSm = 48 << 10;
constexpr int64_t kMostTilesAhead = 4;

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
    if (passes_using[id] < std::max<size_t>(passes.size(), 2) || !value.gathered.empty()) continue;
    if (value.when.is_true() && (work.variations[id].by_row || work.rows == 1)) loads.push_back(id);
  }
  return loads;
}

}  // namespace

int64_t shared_bytes_for_each(int64_t blocks_per_sm, const Target& target) {
  constexpr int64_t kReservedByDriver = 1024;
  constexpr int64_t kGrain = 256;
  return (target.shared_bytes_per_block + kReservedByDriver) / blocks_per_sm / kGrain * kGrain - kReservedByDriver;
}

std::optional<Staging> plan_staging(const Graph& graph, const Workload& work, const Plan& plan, const Target& target,
                                    int64_t used_bytes) {
  if (plan.is_persistent || !target.has_async_copies()) return std::nullopt;
  const int64_t lanes = plan.rows.vector_width * plan.columns.vector_width;
  const Traffic traffic(graph, work);
  Staging staging{.outlasts_pass = plan.split != Split::Grid};
  // With nothing to park, more of the room goes to tiles that are on their way.
  const int64_t in_flight = staging.outlasts_pass ? kBytesInFlightForEachSm : 2 * kBytesInFlightForEachSm;
  int64_t tile_bytes = 0;
  for (const ValueId id : repeated_loads(work)) {
    const int64_t bytes = dataTypeSize(work.flow[id].dtype) * lanes;
    if (bytes < kLeastCopyBytes || bytes > Node::kVectorBytes) continue;
    if (!traffic.is_aligned_stream(id, plan.rows.vector_width, plan.columns.vector_width, plan.peeled_for)) continue;
    staging.loads.push_back(id);
    tile_bytes += bytes * plan.threads() * plan.rows.unroll * plan.columns.unroll;
  }
  if (tile_bytes == 0) return std::nullopt;

  const int64_t blocks_per_sm = std::max<int64_t>(plan.blocks_per_sm, 1);
  const int64_t room = std::min((shared_bytes_for_each(blocks_per_sm, target) - used_bytes) / tile_bytes,
                                ceil_pow2(plan.column_iterations(work)));
  const int64_t ahead = std::min(ceil_div(in_flight, tile_bytes * blocks_per_sm), kMostTilesAhead);
  staging.stages = std::min(room, ahead + 1);
  staging.persistent_tiles = staging.outlasts_pass ? room - staging.stages : 0;
  return staging.stages > 1 ? std::optional(staging) : std::nullopt;
}

}  // namespace nvfuser
