#pragma once

#include "kernel/cuda_printer.h"
#include "plan/segment.h"
#include "plan/target.h"

namespace nvfuser {

struct WriteBack {
  kir::PrintedKernel printed;
  std::string description;
};

/// The fixed strided copy, if this segment writes a temporary over an argument and no planned kernel would do better.
std::optional<WriteBack> fixed_write_back(const Graph& graph, const Segment& segment, const Target& target);

}  // namespace nvfuser
