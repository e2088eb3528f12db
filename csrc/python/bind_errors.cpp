#include "driver/compiling.h"
#include "driver/gpu.h"
#include "python/bindings.h"
#include "support/require.h"

namespace nvfuser::python {

void bind_errors(py::module_& module) {
  // The Python layer adds a script to these two.
  py::register_local_exception<CompileError>(module, "CompileError", PyExc_RuntimeError);
  py::register_local_exception<InternalError>(module, "InternalError", PyExc_RuntimeError);
  py::register_local_exception<MissingKernel>(module, "MissingKernelError", PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const GpuOutOfMemory& error) {
      py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
    }
  });
}

}  // namespace nvfuser::python
