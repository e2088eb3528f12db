#include "compiler/kernel_writer.h"

#include "explain/transfers.h"
#include "kernel/passes.h"
#include "lower/lower.h"
#include "plan/staging.h"

namespace nvfuser {

kir::PrintedKernel KernelWriter::printed(kir::Kernel kernel) const {
  dump.add({"kernel_ir"}, [&] { return kir::print_cuda(kernel).text; });
  kernel = kir::share_divisions(kir::vectorize(kir::hoist(std::move(kernel))));
  return kir::print_cuda(kir::place_barriers(std::move(kernel)), params);
}

std::pair<Plan, kir::PrintedKernel> KernelWriter::fitted(Workload& work, const PlanHints& hints) const {
  Plan plan = make_plan(graph, work, target, hints);
  if (plan.has_expensive_passes(work) && pair_reductions(graph, work)) plan = make_plan(graph, work, target, hints);
  kir::PrintedKernel kernel = printed(kir::lower(graph, work, plan));
  Target smaller = target;
  const auto plan_again = [&] {
    plan = make_plan(graph, work, smaller, hints);
    kernel = printed(kir::lower(graph, work, plan));
  };
  // Smaller blocks exchange less through shared memory.
  while (kernel.shared_bytes > target.shared_bytes_per_block && plan.threads() > kWarp) {
    smaller.threads_per_block = plan.threads() / 2;
    plan_again();
  }
  if (!plan.is_persistent) read_back_results(graph, work);
  plan.staging = plan_staging(graph, work, plan, target, kernel.shared_bytes);
  if (plan.staging || !work.read_back.empty()) kernel = printed(kir::lower(graph, work, plan));
  return {std::move(plan), std::move(kernel)};
}

Program::Kernel KernelWriter::planned(Workload work, const PlanHints& hints) const {
  auto [plan, kernel] = fitted(work, hints);
  return {std::move(kernel), describe(work, plan), work.kind(), bytes_read_again(work, plan)};
}

}  // namespace nvfuser
