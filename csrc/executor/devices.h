#pragma once

#include "driver/gpu.h"
#include "emulator/emulator.h"

namespace nvfuser {

/// The GPU with this ordinal or what stands in for it, or for Host::kCpu the emulator.
Device& device_at(int index);

/// From now on, every ordinal names one device that compiles for this target and launches nothing.
void stand_in_for_gpus(const Target& target);

}  // namespace nvfuser
