#include "python/bindings.h"

namespace {

namespace py = pybind11;

/// Pickle's oldest protocols would make a bare instance of pybind11's base class, which aborts the process.
void settle_pickling(const py::module_& module) {
  const auto by_number = [](const py::object& self) {
    return py::make_tuple(py::type::of(self), py::make_tuple(py::int_(self)));
  };
  const auto refuse = [](py::handle self) {
    throw py::type_error(std::string("cannot pickle '") + Py_TYPE(self.ptr())->tp_name + "' object");
  };
  for (const auto& [name, member] : module.attr("__dict__").cast<py::dict>()) {
    if (!PyType_Check(member.ptr()) || PyExceptionClass_Check(member.ptr())) continue;
    const py::is_method method(member);
    member.attr("__reduce__") =
        py::hasattr(member, "__members__") ? py::cpp_function(by_number, method) : py::cpp_function(refuse, method);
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
  nvfuser::python::bind_runtime(module);
  settle_pickling(module);
}
