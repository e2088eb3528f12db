// What `nvfuser._backend.running` records a graph's steps with, and loads its planned runs by.

#include "executor/devices.h"
#include "executor/executor.h"
#include "python/native_function.h"
#include "python/planned_run.h"
#include "python/torch_host.h"
#include "python/torch_reader.h"
#include "support/stats.h"

namespace nvfuser::python {
namespace {

using Layout = std::tuple<DataType, Shape, Shape>;
using Places = std::vector<std::pair<int32_t, int64_t>>;

TensorLayout layout_from(Layout given) {
  return {std::get<0>(given), std::move(std::get<1>(given)), std::move(std::get<2>(given))};
}

/// A program that has just run on these inputs, as launches that can be made again; or None if it does more than
/// launch kernels on whole tensors of its device.
py::object dissect(Executor& executor, py::handle inputs, int device) {
  const Arguments arguments = TorchReader::instance().read(inputs);
  if (executor.fusion().randomDraws() > 0) return py::none();
  for (const Argument& argument : arguments.values) {
    if (argument.is_copy || (argument.is_tensor && argument.device != device)) return py::none();
  }
  const auto program = executor.program_for(arguments.values, device_at(device), TorchHost::instance());
  if (!program || !program->calls.empty()) return py::none();
  std::vector<Program::Slot> results;
  for (const Program::Operand& result : program->results) {
    if (!result.takes_over && (result.view || result.slot < program->argument_count)) return py::none();
    results.push_back(result.slot);
  }
  std::vector<BoundLaunch> launches;
  for (const Program::Step& step : program->steps) {
    if (step.kernel >= 0) launches.emplace_back(*program, program->kernels[step.kernel], arguments.values);
  }
  std::vector<Layout> layouts;
  for (const TensorLayout& layout : program->layouts) layouts.emplace_back(layout.dtype, layout.sizes, layout.strides);
  std::vector<Program::Slot> written;
  for (const Program::Update& update : program->updates) written.push_back(update.slot);
  return py::make_tuple(std::move(launches), layouts, results, written);
}

/// None if it is no tensor that kernels can read where it is, no number and no list of numbers.
std::optional<std::vector<int64_t>> describe(py::handle value) {
  std::vector<int64_t> description;
  try {
    const bool is_list = PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
    for (const Arguments read = TorchReader::instance().read(py::make_tuple(value));
         const Argument& each : read.values) {
      if (each.is_copy || (is_list && each.is_tensor)) return std::nullopt;
      append_description(each, description);
    }
  } catch (const Error&) {
    return std::nullopt;
  } catch (const py::type_error&) {
    return std::nullopt;
  }
  return description;
}

/// A hash of the sizes among a graph's inputs. It only picks a plan, whose runs check their own inputs.
size_t hash_of_sizes(const py::list& inputs) {
  static PyObject* const tensor_type = py::object(py::module_::import("torch").attr("Tensor")).release().ptr();
  size_t hash = 0;
  for (PyObject* input : items_of(inputs.ptr())) {
    DLTensor view{};
    if (PyLong_CheckExact(input)) {
      hash = hash_combine(hash, PyObject_Hash(input));
    } else if (!PyObject_TypeCheck(input, reinterpret_cast<PyTypeObject*>(tensor_type))) {
      hash = hash_combine(hash, 1);
    } else if (TorchReader::instance().exchange().dltensor_from_py_object_no_sync(input, &view) == 0) {
      hash = hash_range(hash_range(hash, std::span(view.shape, view.ndim)), std::span(view.strides, view.ndim));
    } else {
      PyErr_Clear();
    }
  }
  return hash;
}

struct RunCall {
  static constexpr const char* kName = "planned_run";
  static constexpr int kArity = 1;

  PlannedRun run;

  PyObject* operator()(PyObject* const* arguments) const { return run(arguments[0]).release().ptr(); }
};

py::object load_run(py::handle record, py::handle prepare_capture) {
  Owners owners;
  PlannedRun run{.device = record.attr("device").cast<int>(),
                 .description = record.attr("description").cast<std::vector<int64_t>>(),
                 .input_buffers = record.attr("input_buffers").cast<size_t>(),
                 .written = record.attr("written").cast<std::vector<size_t>>(),
                 .prepare_capture = owners.keep(prepare_capture)};
  for (const py::handle layout : record.attr("allocations"))
    run.allocations.push_back(layout_from(layout.cast<Layout>()));
  for (auto& [buffer, layout] : record.attr("result_buffers").cast<std::vector<std::pair<size_t, Layout>>>())
    run.results.emplace_back(buffer, layout_from(std::move(layout)));
  for (const py::handle item : record.attr("items")) {
    auto [work, places] = item.cast<std::pair<py::object, Places>>();
    if (py::isinstance<BoundLaunch>(work)) {
      auto launch = work.cast<BoundLaunch>();
      NVF_ENSURE(places.size() == launch.places.size());
      for (size_t i = 0; const auto& [buffer, offset] : places) launch.places[i++] = {buffer, offset};
      run.items.emplace_back(std::move(launch));
      continue;
    }
    TorchProduct product{work.attr("name").cast<std::string>()};
    for (size_t i = 0; const py::handle layout : work.attr("layouts")) {
      const auto [buffer, offset] = places.at(i++);
      product.matrices.push_back({{buffer, offset}, layout_from(layout.cast<Layout>())});
    }
    run.items.emplace_back(std::move(product));
  }
  return native_function(RunCall{std::move(run)}, owners);
}

/// Whether all are plain tensors, and no two have interleaved or common bytes.
bool lie_apart(const py::list& tensors) {
  const py::module_ torch = py::module_::import("torch");
  const py::object plain = torch.attr("Tensor");
  const py::object parameter = torch.attr("nn").attr("Parameter");
  const auto lend = TorchReader::instance().exchange().dltensor_from_py_object_no_sync;
  std::vector<std::pair<uint64_t, uint64_t>> spans;
  spans.reserve(tensors.size());
  for (const py::handle tensor : tensors) {
    const py::handle type = py::type::handle_of(tensor);
    DLTensor view{};
    if ((!type.is(plain) && !type.is(parameter)) || lend(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return false;
    }
    int64_t elements = 1;
    for (int32_t axis = 0; axis < view.ndim; ++axis)
      elements += std::max<int64_t>(view.shape[axis] - 1, 0) * view.strides[axis];
    const uint64_t begin = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
    spans.emplace_back(begin, begin + elements * ceil_div(view.dtype.bits * view.dtype.lanes, 8));
  }
  std::ranges::sort(spans);
  return std::ranges::adjacent_find(spans, [](const auto& a, const auto& b) { return b.first < a.second; }) ==
         spans.end();
}

/// The addresses of some modules' classes. Each of `families` is the number of a module that has been reached and the
/// names of its children, which are reached next. The result is None if a child is missing.
py::object classes_within(const py::list& roots, const py::tuple& families) {
  const py::str attribute("_modules");
  std::vector<py::object> modules;
  for (const py::handle root : roots) modules.push_back(py::reinterpret_borrow<py::object>(root));
  try {
    for (const py::handle family : families) {
      const auto [parent, names] = family.cast<std::pair<size_t, py::tuple>>();
      const py::object children = modules.at(parent).attr(attribute);
      for (const py::handle name : names) modules.emplace_back(children[name]);
    }
  } catch (const py::error_already_set&) {
    return py::none();
  }
  std::vector<const void*> classes;
  classes.reserve(modules.size());
  for (const py::object& module : modules) classes.push_back(Py_TYPE(module.ptr()));
  return py::bytes(reinterpret_cast<const char*>(classes.data()), classes.size() * sizeof(void*));
}

}  // namespace

void bind_runs(py::module_& module) {
  py::class_<BoundLaunch>(module, "BoundLaunch").def_property_readonly("places", [](const BoundLaunch& launch) {
    Places places;
    for (const auto& [buffer, offset] : launch.places) places.emplace_back(buffer, offset);
    return places;
  });
  module.def("dissect", &dissect).def("describe_value", &describe).def("hash_of_sizes", &hash_of_sizes);
  module.def("load_run", &load_run).def("lie_apart", &lie_apart).def("classes_within", &classes_within);
  module.def("new_stream", [](int device) {
    const auto activation = device_at(device).activate();
    return reinterpret_cast<uintptr_t>(new_stream());
  });
  module.def("run_counts", [] {
    return std::tuple(stats().planned_runs.load(), stats().graph_captures.load(), stats().graph_launches.load());
  });
}

}  // namespace nvfuser::python
