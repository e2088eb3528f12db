#include "compiler/alternatives.h"
#include "compiler/choose_matmuls.h"
#include "compiler/compile.h"
#include "compiler/pipeline.h"
#include "executor/devices.h"
#include "executor/executor_cache.h"
#include "graph/bind.h"
#include "plan/matmul_plan.h"
#include "plan/product_plan.h"
#include "plan/propose.h"
#include "python/execute.h"
#include "python/program.h"
#include "python/torch_host.h"
#include "support/environment.h"
#include "upstream/applied_schedule.h"
#include "upstream/launch_check.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

int device_for(const Executor& executor, const Arguments& arguments, std::optional<int> requested) {
  if (!requested) requested = executor.options().compile_params.device;
  const std::optional<int> found = executor.device_of(arguments.values, requested);
  return found ? *found : TorchHost::instance().device_without_tensors(requested);
}

bool is_emulating() { return environment_lists("NVFUSER_ENABLE", "emulate"); }

/// Returns None, having checked the inputs, if they are for the reference evaluator.
py::object run(Executor& executor, py::handle inputs, std::optional<int> requested, bool always_emulates,
               const Program::Observer& observer) {
  const Arguments arguments = TorchReader::instance().read(inputs);
  const int index = device_for(executor, arguments, requested);
  const bool is_on_cpu = index == Argument::kCpu;
  if (is_on_cpu && !always_emulates && !is_emulating()) {
    bind_arguments(executor.fusion(), arguments.values);
    return py::none();
  }
  std::vector<HostTensor> results =
      executor.execute(arguments.values, device_at(index), TorchHost::instance(), observer);
  py::list outputs(results.size());
  for (Py_ssize_t i = 0; HostTensor& result : results) {
    PyList_SET_ITEM(outputs.ptr(), i++, static_cast<PyObject*>(result.handle.release()));
  }
  return outputs;
}

std::shared_ptr<Program> program_for(Executor& executor, py::handle inputs, std::optional<int> requested) {
  const Arguments arguments = TorchReader::instance().read(inputs);
  Device& device = device_at(device_for(executor, arguments, requested));
  return std::const_pointer_cast<Program>(executor.program_for(arguments.values, device, TorchHost::instance()));
}

/// Compiles without running, for the emulator if the inputs are on the CPU.
void prepare(Executor& executor, py::handle inputs, std::optional<int> requested, const LaunchParams& constraints) {
  const Arguments arguments = TorchReader::instance().read(inputs);
  Device& device = device_at(device_for(executor, arguments, requested));
  check_launch(executor.fusion(), *executor.prepare(arguments.values, device, TorchHost::instance()), constraints);
}

py::bytes signature_of(const Executor& executor, py::handle inputs, std::optional<int> requested) {
  const Arguments arguments = TorchReader::instance().read(inputs);
  const auto signature = executor.signature_of(arguments.values, device_for(executor, arguments, requested));
  return {reinterpret_cast<const char*>(signature.data()), signature.size() * sizeof(signature[0])};
}

Program compile_for(const Executor& executor, py::handle inputs, const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  check_arguments(executor.fusion(), arguments.values);
  Device absent(0, target);
  return compile(executor.fusion(), arguments.values, executor.options(), absent, {}, TorchHost::instance());
}

/// The candidates for a fusion's first kernel.
py::object first_candidates(const Executor& executor, py::handle inputs, const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  const Partitioned fusion = partition_fusion(executor.fusion(), arguments.values, executor.options(), target, {});
  const auto is_kernel = [&](const Segment& segment) { return !segment.is_library_call(fusion.graph); };
  const auto first = std::ranges::find_if(fusion.parts.segments, is_kernel);
  if (first == fusion.parts.segments.end() || first->form == Form::Attention) return py::list();
  if (first->form == Form::Matmul)
    return py::cast(matmul_candidates(plan_matmul(fusion.graph, fusion.parts, *first, target, {}).shape, target));
  if (first->form == Form::Product)
    return py::cast(product_candidates(plan_product(fusion.graph, fusion.parts, *first, target, {}).shape, target));
  return py::cast(candidates(fusion.graph, workload_of(fusion, *first), target));
}

/// The names of the other candidates for each of a fusion's kernels.
std::vector<std::vector<std::string>> all_candidate_names(const Executor& executor, py::handle inputs,
                                                          const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  const Draft made = draft(executor.fusion(), arguments.values, executor.options(), target);
  std::vector<std::vector<std::string>> names;
  for (const Draft::Step& step : made.steps) {
    if (step.constraints) names.push_back(candidate_names(made.fusion, step, target));
  }
  return names;
}

/// For each product that the library would run, this has the name of its result and the reason. A tuner
/// would overrule the model of their times, so for one that verdict is no reason.
py::dict library_products(const Executor& executor, py::handle inputs, const Target& target) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  const Graph graph =
      rewritten(bind_arguments(executor.fusion(), arguments.values).graph, executor.options(), target, {});
  py::dict reasons;
  for (const Node& node : graph.nodes) {
    if (node.kind != NodeKind::Result) continue;
    const std::string_view reason = graph[node.operands[0]].as<attributes::Library>().reason;
    if (!executor.options().autotune || reason != kExpectedSlower)
      reasons[py::int_(node.tensor_name)] = py::cast(reason);
  }
  return reasons;
}

void bind_executor_cache(py::module_& module) {
  using Switch = std::optional<bool>;
  py::class_<ExecutorCache>(module, "ExecutorCache")
      .def(py::init([](const Fusion& fusion, const Options& options, bool as_scheduled) {
        return std::make_unique<ExecutorCache>(fusion, options, as_scheduled ? &options_as_scheduled : nullptr);
      }))
      .def("usual", &ExecutorCache::usual, py::return_value_policy::reference_internal)
      .def(
          "select",
          [](ExecutorCache& cache, const std::optional<CompileParams>& params, Switch hardware_math, Switch fma,
             Switch early_starts, Switch fuse_matmul, Switch matmul_expr_eval, Switch autotune, Switch lineinfo,
             Switch debug) -> Executor& {
            return cache.select({hardware_math, fma, early_starts, fuse_matmul, matmul_expr_eval, autotune, lineinfo,
                                 debug, params.value_or(CompileParams())});
          },
          "compile_params"_a = py::none(), "hardware_math"_a = py::none(), "fma"_a = py::none(),
          "early_starts"_a = py::none(), "fuse_matmul"_a = py::none(), "matmul_expr_eval"_a = py::none(),
          "autotune"_a = py::none(), "kernel_lineinfo"_a = py::none(), "kernel_debug"_a = py::none(),
          py::return_value_policy::reference_internal)
      .def("last_program",
           [](const ExecutorCache& cache) { return std::const_pointer_cast<Program>(cache.last_program()); });
}

}  // namespace

py::object execute(Executor& executor, py::handle inputs, std::optional<int> requested) {
  return TorchReader::instance().autograd_is_watching(inputs) ? py::none()
                                                              : run(executor, inputs, requested, false, nullptr);
}

void bind_executor(py::module_& module) {
  bind_program(module);
  py::class_<Executor>(module, "Executor")
      .def(py::init<const Fusion&, const Options&>())
      .def_property_readonly("options", [](const Executor& executor) { return executor.options(); })
      .def_property_readonly("dumps", [](const Executor& executor) { return !executor.options().dump.empty(); })
      .def("execute", &execute)
      .def("run",
           [](Executor& executor, py::handle inputs, std::optional<int> requested, bool emulates, py::handle recorder) {
             return run(executor, inputs, requested, emulates, recorder.is_none() ? nullptr : observer_for(recorder));
           })
      .def("prepare", &prepare)
      .def("forget_lengths", &Executor::forget_lengths)
      .def("signature_of", &signature_of)
      .def("program_for", &program_for)
      .def("compile_for", &compile_for)
      .def("candidates", &first_candidates)
      .def("candidate_names", &all_candidate_names)
      .def("library_products", &library_products)
      .def("last_program",
           [](Executor& executor) { return std::const_pointer_cast<Program>(executor.last_program()); });
  module.def("autograd_is_watching",
             [](py::handle inputs) { return TorchReader::instance().autograd_is_watching(inputs); });
  module.def("check_inputs", [](py::handle inputs) { TorchReader::instance().read(inputs); });
  bind_executor_cache(module);
  module.def("is_emulating", &is_emulating);
}

}  // namespace nvfuser::python
