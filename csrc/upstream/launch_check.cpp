#include "upstream/launch_check.h"

#include "support/require.h"
#include "upstream/applied_schedule.h"
#include "upstream/parameter_translation.h"

namespace nvfuser {

void check_launch(const Fusion& fusion, const Program& program, const LaunchParams& constraints) {
  const std::shared_ptr<const HeuristicParams> params = applied_scheduler(fusion);
  if (program.kernels.empty() || (params && params->lparams == constraints)) return;
  // Any later kernel only adds up the first one's partial sums.
  const LaunchParams sizes = launch_params_of(program.kernels[0].printed.launch);
  for (const auto& [name, type] : kLaunchSizes) {
    NVF_REQUIRE(!constraints.hasDim(type) || constraints.getDim(type) == sizes.getDim(type),
                "launch constraint {} is {}, but the schedule makes it {} for these inputs", name,
                constraints.getDim(type), sizes.getDim(type));
  }
}

}  // namespace nvfuser
