#include "upstream/applied_schedule.h"

#include <algorithm>

#include "graph/factored_view.h"
#include "support/require.h"
#include "upstream/parameter_translation.h"

namespace nvfuser {
namespace {

constexpr const char* kAppliedKey = "nvfuser.applied_scheduler";

struct AppliedScheduler {
  std::shared_ptr<const HeuristicParams> params;
};

void require_no_hand_schedule(const Fusion& fusion, SchedulerType type) {
  const TensorView* tensor = first_scheduled_by_hand(fusion);
  NVF_REQUIRE(!tensor, "the {} scheduler plans the whole fusion, but {} is scheduled by hand", type,
              tensor->toString());
}

}  // namespace

void apply_scheduler(Fusion& fusion, const HeuristicParams& params) {
  require_no_hand_schedule(fusion, params.scheduler_type);
  require_derived_sizes_unchanged(params);
  fusion.manage(kAppliedKey, AppliedScheduler{params.clone()});
}

std::shared_ptr<const HeuristicParams> applied_scheduler(const Fusion& fusion) {
  return fusion.getManagedSafe<AppliedScheduler>(kAppliedKey).value_or(AppliedScheduler()).params;
}

Options options_as_scheduled(const Fusion& fusion, Options options) {
  const std::shared_ptr<const HeuristicParams> params = applied_scheduler(fusion);
  options.auto_schedule = params != nullptr;
  if (params) options.compile_params = merged(options.compile_params, params->cparams);
  if (options.compile_params.enable_ptxas_verbose) options.dump.insert("ptxas_verbose");
  if (!params) return options;
  require_no_hand_schedule(fusion, params->scheduler_type);
  add_edits(options.constraints, *params);
  if (params->scheduler_type == SchedulerType::Matmul) {
    options.fuse_matmul = true;
    options.matmul_expr_eval = false;
  }
  return options;
}

const TensorView* first_scheduled_by_hand(const Fusion& fusion) {
  const auto is_bound = [](const IterDomain* id) { return id->getParallelType() != ParallelType::Serial; };
  for (const TensorView* tensor : fusion.allTvs()) {
    if (is_factored(*tensor) || tensor->getLoopDomain() != tensor->getLogicalDomain() ||
        std::ranges::any_of(tensor->getLoopDomain(), is_bound) || tensor->getComputeAtPosition() > 0 ||
        tensor->getMemoryType() == MemoryType::Shared ||
        tensor->copyType().value_or(LoadStoreOpType::Set) != LoadStoreOpType::Set)
      return tensor;
  }
  return nullptr;
}

bool is_scheduled(const Fusion& fusion) { return applied_scheduler(fusion) || first_scheduled_by_hand(fusion); }

}  // namespace nvfuser
