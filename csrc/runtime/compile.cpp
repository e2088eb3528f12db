#include "runtime/compile.h"

#include "kernel/lower.h"
#include "kernel/passes.h"
#include "passes/rewrites.h"
#include "plan/updates.h"
#include "runtime/assemble.h"
#include "runtime/dump.h"

namespace nvfuser {
namespace {

Graph rewrite(Graph graph, const Options& options) {
  graph = simplify(return_views(std::move(graph)));
  // After sharing, so that a product which is used twice is rounded the same way both times.
  if (options.fma) graph = simplify(contract_products(std::move(graph)));
  if (options.hardware_math) graph = use_hardware_math(std::move(graph));
  return view_around_library_calls(choose_layouts(std::move(graph)));
}

kir::PrintedKernel finish(kir::Kernel kernel, Dump& dump) {
  dump.add({"kernel_ir"}, [&] { return kir::print_cuda(kernel).text; });
  return kir::print_cuda(kir::place_barriers(kir::vectorize(kir::hoist(std::move(kernel)))));
}

Program planned(BoundFusion bound, const Options& options, const Target& target, Dump& dump) {
  Graph graph = rewrite(std::move(bound.graph), options);
  const Partition parts = partition_around_updates(graph);
  dump.add({"fusion_ir"}, [&] { return graph.to_string(); });
  Assembler program(graph, bound.argument_count);
  for (const Segment& segment : parts.segments) {
    if (segment.is_library_call(graph)) {
      program.add_library_call(segment.anchors[0].node);
      continue;
    }
    const Workload work = flatten(graph, parts, segment);
    const Plan plan = make_plan(graph, work, target, options.hints);
    program.add_kernel(finish(kir::lower(graph, work, plan), dump), describe(work, plan));
  }
  return std::move(program).finish();
}

Program scheduled(const Fusion& fusion, BoundFusion bound, const Target& target, Dump& dump) {
  bound.graph = choose_layouts(return_views(std::move(bound.graph)));
  const Schedule schedule = read_schedule(fusion, bound, target);
  Assembler program(bound.graph, bound.argument_count);
  if (!schedule.stages.empty())
    program.add_kernel(finish(kir::lower(bound.graph, schedule), dump), "scheduled by hand");
  return std::move(program).finish();
}

}  // namespace

Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Host& host) {
  Dump dump(options);
  dump.add({"fusion_ir_original", "fusion_ir_math"}, [&] { return fusion.toString(); });
  const Target target = options.target.value_or(device.target());
  BoundFusion bound = bind_arguments(fusion, arguments);
  Program program = options.auto_schedule ? planned(std::move(bound), options, target, dump)
                                          : scheduled(fusion, std::move(bound), target, dump);
  program.load_kernels(device, host);
  dump.finish(program);
  return program;
}

std::vector<std::vector<int64_t>> stored_by_step(const Fusion& fusion, std::span<const Argument> arguments,
                                                 const Options& options) {
  Graph graph = rewrite(bind_arguments(fusion, arguments).graph, options);
  const Partition parts = partition_around_updates(graph);
  std::vector<std::vector<int64_t>> steps;
  for (const Segment& segment : parts.segments) {
    std::vector<int64_t>& names = steps.emplace_back();
    for (const Access& access : segment.accesses) {
      const int64_t name = graph[access.node].tensor_name;
      if (access.is_write && parts.is_stored[access.node] && name >= 0) names.push_back(name);
    }
  }
  return steps;
}

}  // namespace nvfuser
