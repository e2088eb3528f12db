// SchedulerEntry. What each edit does to a kernel is in tests/test_schedulers.py.

#include "driver/described_arguments.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "upstream/applied_schedule.h"
#include "upstream/launch_check.h"

namespace nvfuser::testing {
namespace {

struct RowSum : FusionFixture {
  RowSum() : given{host.counting({6, 256})} { fusion.addOutput(sum(input({6, 256}), {1})); }

  FloatHost host;
  KernelArgumentHolder given;
};

TEST(schedule_with_takes_only_the_kind_of_kernel_that_is_planned) {
  RowSum f;
  CHECK(SchedulerEntry::findCompatibleSchedulers(&f.fusion, f.given) == std::vector{SchedulerType::Reduction});
  CHECK_CONTAINS(SchedulerEntry::canSchedule(&f.fusion, SchedulerType::PointWise, f.given).second, "a reduction");
  CHECK_ERROR(SchedulerEntry::scheduleWith(&f.fusion, SchedulerType::Matmul, f.given), "no matmul or linear");
  CHECK_ERROR(SchedulerEntry::scheduleWith(nullptr, SchedulerType::Reduction, f.given), "null");
  CHECK(!is_scheduled(f.fusion));
  const auto params = SchedulerEntry::scheduleWith(&f.fusion, SchedulerType::Reduction, f.given);
  CHECK(params->sameAs(applied_scheduler(f.fusion).get()));
  CHECK_EQ(params->lparams.bdimx(), params->as<ReductionParams>()->threads_per_row);
  CHECK_ERROR(params->as<PointwiseParams>(), "not of the class");
}

TEST(edited_parameters_follow_a_copy_of_the_fusion_into_its_launch) {
  RowSum f;
  const auto params = SchedulerEntry::computeHeuristics(&f.fusion, SchedulerType::Reduction, f.given);
  params->as<ReductionParams>()->threads_per_row = 16;
  params->as<ReductionParams>()->threads_per_block = 32;
  SchedulerEntry::schedule(&f.fusion, params.get());
  const Fusion copy = f.fusion;
  Executor executor(copy, options_as_scheduled(copy, {}));
  const auto outputs = executor.execute(DescribedArguments(f.given).values(), emulator::device(), f.host);
  CHECK_EQ(static_cast<float*>(outputs[0].data)[5], 256 * (5 * 256 + 127.5F));
  check_launch(copy, *executor.last_program(), {3, 1, 1, 16, 2, 1});
  CHECK_ERROR(check_launch(copy, *executor.last_program(), {-1, -1, -1, 32}),
              "bdimx is 32, but the schedule makes it 16");
}

}  // namespace
}  // namespace nvfuser::testing
