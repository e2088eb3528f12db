#include "plan/general.h"

#include "plan/families/families.h"
#include "plan/propose.h"
#include "target/thresholds.h"

namespace nvfuser {

bool can_be_general(const Workload& work, const Choices& choices) {
  return work.family() == Family::InnerReduction && !work.scan && choices.is_persistent &&
         choices.split == Split::Block && !choices.is_online && !choices.regroups_rows && choices.columns.idle == 0 &&
         choices.rows.vector_width == 1 && !choices.transposes && choices.threads() <= fitted::kLargeBlock;
}

Choices generalized(const Graph& graph, const Workload& work, const Target& target, Choices choices) {
  const Constraints none{.is_general = true};
  if (choices.moves_runs) choices = propose(graph, work, target, none);
  const Problem problem{work, target, none, {graph, work}, target.threads_per_block};
  // A row that is a little longer than a power of two of threads cover takes one step more.
  const int64_t usual = problem.most_unroll_for(choices.columns.vector_width, fitted::kBytesInFlight) + 1;
  choices.columns.unroll = choices.columns.unroll <= usual ? usual : round_up(choices.columns.unroll, 4);
  choices.rows.unroll = 1;
  choices.regroups_rows = false;
  // Whether single elements are scattered depends on the number of threads, which the text must not.
  if (choices.columns.vector_width == 1) choices.early_blocks = 0;
  choices.most_threads = problem.block(fitted::kLargeBlock);
  return choices;
}

}  // namespace nvfuser
