#pragma once

#include "partition/segment.h"
#include "runtime/program.h"

namespace nvfuser {

/// The fixed strided copy, if this segment writes a temporary over an argument and no planned kernel would do better.
std::optional<Program::Kernel> fixed_write_back(const Graph& graph, const Segment& segment, const Target& target);

}  // namespace nvfuser
