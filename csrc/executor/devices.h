#pragma once

#include "driver/gpu.h"
#include "emulator/emulator.h"

namespace nvfuser {

/// The GPU with this ordinal, or for Host::kCpu the emulator.
inline Device& device_at(int index) { return index == Host::kCpu ? emulator::device() : gpu(index); }

}  // namespace nvfuser
