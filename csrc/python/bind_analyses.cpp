// What the core can tell of a fusion without compiling it. Values go by their names, which copies of a fusion share.

#include "executor/gradient_sources.h"
#include "graph/bind.h"
#include "graph/overlap.h"
#include "graph/size_operands.h"
#include "python/torch_reader.h"
#include "upstream/kernel_text.h"
#include "upstream/segmentation.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

/// A fusion's values for some arguments.
struct Binding {
  std::unordered_map<int64_t, Shape> sizes;
  std::unordered_map<int64_t, PolymorphicValue> numbers;
  /// For each output, the written input that it is returned as, if there is one.
  std::vector<std::optional<int>> written_inputs;
  /// For each output, the order in memory that was asked for, if there is one.
  std::vector<std::optional<std::vector<int64_t>>> memory_orders;
};

/// Checks all that a run would.
Binding bind(const Fusion& fusion, py::handle inputs, const std::vector<Val*>& also_deciding) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  check_arguments(fusion, arguments.values);
  const BoundFusion bound = bind_arguments(fusion, arguments.values, true, also_deciding);
  Binding binding;
  for (const auto& [tensor, node] : bound.tensors) binding.sizes[tensor->name()] = bound.graph[node].shape;
  for (const auto& [scalar, number] : bound.numbers) binding.numbers[scalar->name()] = number;
  for (const Output& output : bound.graph.outputs) {
    if (output.destination) continue;
    binding.written_inputs.push_back(output.node ? std::nullopt : std::optional(output.argument));
    binding.memory_orders.push_back(output.memory_order);
  }
  return binding;
}

/// For two views of one storage, which needs no memory.
bool views_overlap(py::handle first, py::handle second) {
  std::vector<Shape> storage;
  Arguments views = TorchReader::instance().describe(py::make_tuple(first, second), storage);
  for (Argument& view : views.values) view.has_address = true;
  return shares_elements(views.values[0], views.values[1]);
}

/// The outputs of each group, where cuts fall only at the tensors that `cuts` names.
std::vector<std::vector<Val*>> segment(const Fusion& fusion, py::handle inputs, const Options& options,
                                       const std::unordered_set<int64_t>& cuts) {
  std::vector<Shape> storage;
  const Arguments arguments = TorchReader::instance().describe(inputs, storage);
  const auto may_cut_at = [&](const TensorView& tensor) { return cuts.contains(tensor.name()); };
  std::vector<std::vector<Val*>> outputs;
  for (const SegmentedGroup& group : segment_groups(fusion, arguments.values, options, may_cut_at))
    outputs.push_back(group.outputs());
  return outputs;
}

py::tuple sources_of(const Fusion& fusion) {
  const GradientSources sources = gradient_sources(fusion);
  py::list writes;
  for (const GradientSources::Write& write : sources.writes) writes.append(py::make_tuple(write.input, write.sources));
  return py::make_tuple(sources.outputs, writes);
}

}  // namespace

void bind_analyses(py::module_& module) {
  py::class_<Binding>(module, "Binding")
      .def_readonly("sizes", &Binding::sizes)
      .def_readonly("numbers", &Binding::numbers)
      .def_readonly("written_inputs", &Binding::written_inputs)
      .def_readonly("memory_orders", &Binding::memory_orders);
  module.def("bind", &bind, "fusion"_a, "inputs"_a, "also_deciding"_a = py::tuple());
  module.def("decides_shapes",
             [](const Fusion& fusion, const std::vector<Val*>& also) { return decides_shapes(fusion, also); });
  module.def("views_overlap", &views_overlap);
  module.def("segment", &segment);
  module.def("gradient_sources", &sources_of);
  module.def("kernel_text", &kernel_text);
}

}  // namespace nvfuser::python
