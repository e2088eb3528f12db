#pragma once

#include "runtime/device.h"

namespace nvfuser {

/// The GPU with this CUDA ordinal, on its primary context, which torch uses too. Loads the driver at first use.
Device& gpu(int index);

}  // namespace nvfuser
