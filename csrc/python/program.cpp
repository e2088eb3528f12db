#include "python/program.h"

#include "explain/explain.h"
#include "support/require.h"
#include "upstream/classification.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

py::tuple as_pair(const Period& period) { return py::make_tuple(period.start, period.end); }

py::dict facts_of(const Program& program) {
  return py::dict("kernels"_a = program.kernels.size(), "calls"_a = program.calls.size(),
                  "input_bytes"_a = program.input_bytes, "output_bytes"_a = program.output_bytes,
                  "bytes_per_second"_a = program.bytes_per_second, "compiling"_a = as_pair(program.compiling));
}

py::dict facts_of(const Program::Kernel& kernel) {
  const kir::LaunchShape& launch = kernel.printed.launch;
  const Binary& binary = kernel.compiled->binary;
  return py::dict(
      "name"_a = kernel.printed.name, "scheduler"_a = kernel.kind ? format_as(scheduler_of(*kernel.kind)) : "user",
      "grid"_a = launch.grid, "block"_a = std::array<int64_t, 3>{launch.threads, 1, 1},
      "cluster"_a = std::array<int64_t, 3>{1, launch.cluster, 1}, "shared_bytes"_a = kernel.printed.shared_bytes,
      "registers"_a = binary.registers, "compiling"_a = as_pair(binary.compiling));
}

py::dict facts_of(const Program& program, const Program::Step& step) {
  py::dict facts = step.kernel >= 0 ? facts_of(program.kernels[step.kernel])
                                    : py::dict("name"_a = program.calls[step.call].name,
                                               "scheduler"_a = format_as(SchedulerType::ExprEval));
  facts["bytes_read"] = step.bytes.read;
  facts["bytes_written"] = step.bytes.written;
  return facts;
}

int64_t flops_of(const attributes::Matmul& product) {
  int64_t depth = 0;
  for (const attributes::Matmul::Term& term : product.terms) depth += term.depth;
  return 2 * product.batch * product.rows * product.columns * depth;
}

/// For each kernel or library call, its facts and what it computes. The program must have its origins.
py::list steps_of(const Program& program) {
  NVF_REQUIRE(program.origins, "only a program from compile_for knows what each of its steps computes");
  py::list steps;
  for (const Program::Step& step : program.steps) {
    if (!step.runs_something()) continue;
    std::vector<int64_t> tensor_names;
    int64_t flops = 0;
    for (const NodeId id : program.origins->nodes_of(steps.size())) {
      const Node& node = program.origins->graph[id];
      if (node.tensor_name >= 0 && node.kind != NodeKind::View) tensor_names.push_back(node.tensor_name);
      if (const auto* product = node.if_is<attributes::Matmul>()) flops += flops_of(*product);
    }
    py::dict facts = facts_of(program, step);
    facts["tensor_names"] = tensor_names;
    facts["flops"] = flops;
    steps.append(facts);
  }
  return steps;
}

}  // namespace

Program::Observer observer_for(py::handle recorder) {
  return [recorder](const Program& program, const Program::Step& step, bool is_done) {
    if (is_done) {
      recorder.attr("after")();
      return;
    }
    if (&step == program.steps.data()) {
      recorder.attr("begin")(facts_of(program));
    }
    recorder.attr("before")(facts_of(program, step));
  };
}

void bind_program(py::module_& module) {
  using Kernel = Program::Kernel;
  py::class_<Kernel>(module, "Kernel", "One kernel of a program.")
      .def_property_readonly("name", [](const Kernel& kernel) { return kernel.printed.name; })
      .def_property_readonly("source", [](const Kernel& kernel) { return kernel.compiled->source; })
      .def_property_readonly("cubin", [](const Kernel& kernel) { return py::bytes(kernel.compiled->binary.image); })
      .def_property_readonly("registers", [](const Kernel& kernel) { return kernel.compiled->binary.registers; })
      .def_property_readonly("spill_bytes", [](const Kernel& kernel) { return kernel.compiled->binary.spill_bytes; })
      .def_property_readonly("_starts_early",
                             [](const Kernel& kernel) { return kernel.printed.launch.uses_dependent_launch; })
      .def("__repr__", [](const Kernel& kernel) { return "<Kernel " + kernel.printed.name + ">"; })
      .def_property_readonly("_text", [](const Kernel& kernel) { return kernel.compiled->text; });
  py::class_<Program, std::shared_ptr<Program>>(
      module, "Program", "The kernels for one signature. str() explains them, and a notebook draws them.")
      .def_readonly("kernels", &Program::kernels)
      .def_readonly("_dump_text", &Program::dump_text)
      .def_property_readonly("_steps", &steps_of)
      .def("__str__", &explain)
      .def("__repr__", &explain)
      .def("to_dot", &draw, "The graph in Graphviz's language, with a cluster for each kernel and shapes on the edges.")
      .def("_repr_mimebundle_", [](py::handle self, const py::args& /*args*/, const py::kwargs& /*options*/) {
        return py::module_::import("nvfuser._notebook").attr("shown")(self);
      });
}

}  // namespace nvfuser::python
