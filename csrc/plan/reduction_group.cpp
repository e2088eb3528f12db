#include "plan/reduction_group.h"

#include "target/thresholds.h"

namespace nvfuser {

bool ReductionGroup::gains_by_regrouping() const {
  return can_regroup() && (split != Split::Block || accumulators * warps() >= fitted::kManyPartials);
}

ReductionGroup ReductionGroup::combining() const {
  if (!regroups) return *this;
  return {1, size / accumulators, block_threads, 1, split, blocks_per_row, is_in_loop};
}

int64_t ReductionGroup::shared_bytes(int64_t element_bytes) const {
  const ReductionGroup group = combining();
  // Blocks that share a row through the grid reduce once before they publish, and once after they collect.
  const int64_t exchanges = group.warps() == 1 && !most_threads ? 0 : split == Split::Grid ? 2 : 1;
  int64_t bytes = exchanges * buffer_bytes(group.block_exchange_elements(), element_bytes);
  if (regroups) bytes += buffer_bytes(regrouping_elements(), element_bytes) + buffer_bytes(results(), element_bytes);
  if (split == Split::Cluster) bytes += buffer_bytes(group.cluster_exchange_words(element_bytes), 4);
  return bytes;
}

}  // namespace nvfuser
