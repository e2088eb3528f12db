#include "upstream/all_schedulers.h"

#include <algorithm>

#include "driver/described_arguments.h"
#include "support/require.h"
#include "upstream/applied_schedule.h"
#include "upstream/classification.h"
#include "upstream/parameter_translation.h"

namespace nvfuser {
namespace {

Schedulers schedulers_for(const Fusion* fusion, const KernelArgumentHolder& inputs) {
  NVF_REQUIRE(fusion, "SchedulerEntry: expected a fusion, but got null");
  const DescribedArguments arguments(inputs);
  int device = Argument::kCpu;
  for (const Argument& argument : arguments.values()) device = std::max(device, argument.device);
  return {*fusion, arguments.values(), Options::from_environment(), device};
}

std::string described(const char* name, const HeuristicParams& params, const std::string& fields) {
  return fmt::format("{}(scheduler_type={}, {}lparams={}, cparams={})", name, params.scheduler_type, fields,
                     params.lparams.toString(), params.cparams.toString());
}

}  // namespace

const char* format_as(SchedulerType type) {
  constexpr std::array kNames = {"none",
                                 "no_op",
                                 "pointwise",
                                 "matmul",
                                 "reduction",
                                 "inner_persistent",
                                 "inner_outer_persistent",
                                 "outer_persistent",
                                 "transpose",
                                 "expr_eval",
                                 "resize"};
  return kNames.at(static_cast<size_t>(type));
}

std::string HeuristicParams::toString() const { return described("HeuristicParams", *this, ""); }

bool HeuristicParams::sameAs(const HeuristicParams* other) const { return other && toString() == other->toString(); }

std::string PointwiseParams::toString() const {
  return described("PointwiseParams", *this,
                   fmt::format("break_point={}, split_block={}, split_grid_y_dim={}, flip_grid_binding={}, "
                               "vectorization_factor={}, unroll_factor_inner={}, unroll_factor_outer={}, ",
                               break_point, split_block, split_grid_y_dim, flip_grid_binding, vectorization_factor,
                               unroll_factor_inner, unroll_factor_outer));
}

std::string ReductionParams::toString() const {
  // Upstream's fields repeat ours, unless they are edited.
  const ReductionParams before = proposed ? *proposed->as<ReductionParams>() : ReductionParams();
  std::string edits;
#define NVF_FIELD(Type, name, initial) \
  if ((name) != before.name) edits += fmt::format(#name "={}, ", name);
#include "upstream/reduction_fields.def"
#undef NVF_FIELD
  return described("ReductionParams", *this,
                   fmt::format("vectorization_factor={}, unroll_factor={}, threads_per_row={}, threads_per_block={}, "
                               "cluster_size={}, is_resident={}, {}",
                               vectorization_factor, unroll_factor, threads_per_row, threads_per_block, cluster_size,
                               is_resident, edits));
}

std::pair<bool, std::string> SchedulerEntry::canSchedule(const Fusion* fusion, SchedulerType type,
                                                         const KernelArgumentHolder& inputs) {
  return schedulers_for(fusion, inputs).can_schedule(type);
}

std::vector<SchedulerType> SchedulerEntry::findCompatibleSchedulers(const Fusion* fusion,
                                                                    const KernelArgumentHolder& inputs) {
  return schedulers_for(fusion, inputs).compatible();
}

std::unique_ptr<HeuristicParams> SchedulerEntry::computeHeuristics(const Fusion* fusion, SchedulerType type,
                                                                   const KernelArgumentHolder& inputs) {
  return schedulers_for(fusion, inputs).propose(type);
}

void SchedulerEntry::schedule(Fusion* fusion, const HeuristicParams* params) {
  NVF_REQUIRE(fusion && params, "schedule: expected a fusion and parameters, but got null");
  apply_scheduler(*fusion, *params);
}

std::unique_ptr<HeuristicParams> SchedulerEntry::scheduleWith(Fusion* fusion, SchedulerType type,
                                                              const KernelArgumentHolder& inputs) {
  std::unique_ptr<HeuristicParams> params = computeHeuristics(fusion, type, inputs);
  schedule(fusion, params.get());
  return params;
}

}  // namespace nvfuser
