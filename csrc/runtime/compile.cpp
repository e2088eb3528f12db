#include "runtime/compile.h"

#include "kernel/lower.h"
#include "kernel/passes.h"
#include "passes/rewrites.h"

namespace nvfuser {
namespace {

Graph rewrite(Graph graph, const Options& options) {
  graph = simplify(std::move(graph));
  // After sharing, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = simplify(contract_products(std::move(graph)));
  if (options.hardware_math) graph = use_hardware_math(std::move(graph));
  return graph;
}

kir::PrintedKernel finish(kir::Kernel kernel) {
  return kir::print_cuda(kir::place_barriers(kir::vectorize(kir::hoist(std::move(kernel)))));
}

}  // namespace

Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Host& host) {
  const Target target = options.target.value_or(device.target());
  BoundFusion bound = bind(fusion, arguments);
  Graph& graph = bound.graph;
  graph = return_views(std::move(graph));

  std::vector<DescribedKernel> kernels;
  if (options.auto_schedule) {
    graph = choose_layouts(rewrite(std::move(graph), options));
    const Partition parts = partition(graph);
    for (const Segment& segment : parts.segments) {
      const Workload work = flatten(graph, parts, segment);
      const Plan plan = make_plan(graph, work, target, options.hints);
      kernels.push_back({finish(kir::lower(graph, work, plan)), describe(work, plan)});
    }
  } else {
    graph = choose_layouts(std::move(graph));
    const Schedule schedule = read_schedule(fusion, bound, target);
    if (!schedule.stages.empty()) kernels.push_back({finish(kir::lower(graph, schedule)), "scheduled by hand"});
  }

  Program program = assemble(graph, arguments.size(), std::move(kernels));
  program.load_kernels(device, host);
  return program;
}

}  // namespace nvfuser
