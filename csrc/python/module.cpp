#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The compiled core of nvfuser.";
  nvfuser::python::bind_ir(module);
  nvfuser::python::bind_id_model(module);
  nvfuser::python::bind_ops(module);
  nvfuser::python::bind_schedule(module);
  nvfuser::python::bind_schedulers(module);
  nvfuser::python::bind_runtime(module);
}
