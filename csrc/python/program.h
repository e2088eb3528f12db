#pragma once

#include "python/bindings.h"
#include "runtime/program.h"

namespace nvfuser::python {

/// Binds Program and Kernel.
void bind_program(py::module_& module);

/// Tells a `nvfuser._runtime.recording.Recorder`, which must outlive it, of a run's steps.
Program::Observer observer_for(py::handle recorder);

}  // namespace nvfuser::python
