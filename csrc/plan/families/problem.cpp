#include <algorithm>

#include "plan/families/families.h"
#include "target/thresholds.h"

namespace nvfuser {

int64_t Problem::small_block(int64_t elements_per_thread) const {
  return block(fitted::kSmallBlock * elements_per_thread * traffic.distinct_bytes() < fitted::kLeastBlockBytes
                   ? fitted::kMediumBlock
                   : fitted::kSmallBlock);
}

int64_t Problem::most_unroll_for(int64_t width, int64_t bytes) const {
  int64_t for_memory = bytes / (width * traffic.read_bytes());
  // A block of a bundle first has to find its task, which more work for each thread repays.
  if (constraints.bundle) for_memory = 2 * std::max<int64_t>(for_memory, 1);
  const int64_t for_code = fitted::kMostUnrolledOperations / (width * std::max(work.flow.size(), 1));
  return floor_pow2(std::clamp<int64_t>(std::min(for_memory, for_code), 1, fitted::kMostUnroll));
}

int64_t Problem::unroll_for(int64_t width, int64_t bytes, bool is_all_or_nothing) const {
  if (constraints.unroll) return constraints.unroll;
  const int64_t elements = constraints.bundle ? constraints.bundle->elements : int64_t{work.rows * work.columns};
  int64_t for_threads = elements / (width * fitted::kBusyThreads * target.sm_count);
  if (is_all_or_nothing) for_threads = for_threads < fitted::kMostUnroll / 2 ? 1 : fitted::kMostUnroll;
  return floor_pow2(std::clamp<int64_t>(for_threads, 1, most_unroll_for(width, bytes)));
}

int64_t Problem::persistent_unroll(int64_t width) const {
  return std::clamp<int64_t>(fitted::kPersistentBytes / (width * traffic.kept_bytes()), 1, 2 * fitted::kMostUnroll);
}

int64_t Problem::threads_in_line(int64_t width) const {
  return std::clamp<int64_t>(kCacheLineBytes / (width * traffic.widest()), 1, kWarp);
}

int64_t Problem::width_along_columns(const std::optional<Index>& peeled_for) const {
  return peeled_for ? Node::kVectorBytes / traffic.widest() : traffic.width_along(Workload::kColumn, work.columns);
}

Choices Problem::streamed(Choices choices, int64_t registers) const {
  choices.is_persistent = false;
  const int64_t blocks_per_sm =
      target.blocks_per_sm_with(std::max(constraints.least_registers, registers), choices.threads());
  if (traffic.kept_bytes() > 0) choices.blocks_per_sm = blocks_per_sm;
  const int64_t blocks = blocks_with_room(choices, blocks_per_sm);
  if (blocks < 2 || work.scan) return choices;
  choices.blocks_per_sm = blocks_per_sm;
  choices.split = target.cluster_size > 1 && blocks < fitted::kLeastGridSplit ? Split::Cluster : Split::Grid;
  choices.blocks_per_row = choices.split == Split::Cluster ? floor_pow2(blocks) : blocks;
  return choices;
}

int64_t Problem::blocks_with_room(const Choices& choices, int64_t blocks_per_sm) const {
  const int64_t room = blocks_per_sm * target.sm_count / ceil_div(work.rows, choices.rows.tile());
  return std::min<int64_t>(room, ceil_div(work.columns, choices.columns.tile()));
}

}  // namespace nvfuser
