#pragma once

#include "executor/executor.h"
#include "python/bindings.h"

namespace nvfuser::python {

/// The warm call. It returns None, having done nothing, if autograd has to hear of the call or if the inputs are for
/// the reference evaluator.
py::object execute(Executor& executor, py::handle inputs, std::optional<int> requested);

}  // namespace nvfuser::python
