#pragma once

#include "driver/device.h"

namespace nvfuser {

/// The driver had no memory for a kernel's code or its threads' stacks.
class GpuOutOfMemory : public Error {
 public:
  using Error::Error;
};

/// The GPU with this CUDA ordinal, on its primary context, which torch uses too. Loads the driver at first use.
Device& gpu(int index);

bool is_built_with_cuda();
/// The newest CUDA that the driver runs, as 1000 * major + 10 * minor, or 0 if there is none. It does not start CUDA.
int driver_version();

}  // namespace nvfuser
