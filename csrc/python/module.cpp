#include "python/bindings.h"

namespace {

namespace py = pybind11;

/// Pickle's oldest protocols would make a bare instance of pybind11's base class, which aborts the process.
void settle_pickling(py::handle type) {
  const auto by_number = [](const py::object& self) {
    return py::make_tuple(py::type::of(self), py::make_tuple(py::int_(self)));
  };
  const auto refuse = [](py::handle self) {
    throw py::type_error(std::string("cannot pickle '") + Py_TYPE(self.ptr())->tp_name + "' object");
  };
  const py::is_method method(type);
  type.attr("__reduce__") =
      py::hasattr(type, "__members__") ? py::cpp_function(by_number, method) : py::cpp_function(refuse, method);
}

/// For an object that holds no C++ value, pybind11 allocates raw memory and uses it as one. It allocates nothing else
/// through this hook.
void refuse_hollow_objects(py::handle type) {
  if (auto* info = py::detail::get_type_info(reinterpret_cast<PyTypeObject*>(type.ptr()))) {
    info->operator_new = [](size_t /*bytes*/) -> void* {
      throw py::type_error("got an nvfuser object whose __init__ has not run");
    };
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.doc() = "The compiled core of nvfuser.";
  nvfuser::python::bind_ir(module);
  nvfuser::python::bind_id_model(module);
  nvfuser::python::bind_ops(module);
  nvfuser::python::bind_schedule(module);
  nvfuser::python::bind_schedulers(module);
  nvfuser::python::bind_matmul_params(module);
  nvfuser::python::bind_errors(module);
  nvfuser::python::bind_options(module);
  nvfuser::python::bind_executor(module);
  nvfuser::python::bind_analyses(module);
  nvfuser::python::bind_driver(module);
  nvfuser::python::bind_disk_cache(module);
  nvfuser::python::bind_kernel_packs(module);
  nvfuser::python::bind_steps(module);
  nvfuser::python::bind_runs(module);
  nvfuser::python::bind_guards(module);
  nvfuser::python::bind_shortcuts(module);
  for (const auto& [name, member] : module.attr("__dict__").cast<py::dict>()) {
    if (!PyType_Check(member.ptr()) || PyExceptionClass_Check(member.ptr())) continue;
    settle_pickling(member);
    refuse_hollow_objects(member);
  }
}
