#pragma once

#include "ir/parameters.h"
#include "runtime/program.h"

namespace nvfuser {

/// Refuses, naming it, a size in `constraints` that the kernel of `program` is not launched with. The `lparams` of the
/// fusion's own scheduler always pass: they are part of its parameters, and follow the edits to the rest.
void check_launch(const Fusion& fusion, const Program& program, const LaunchParams& constraints);

}  // namespace nvfuser
