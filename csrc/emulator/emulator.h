#pragma once

#include "driver/device.h"

namespace nvfuser::emulator {

/// Runs the source that NVRTC would get on the host, compiled by $CXX or `c++`. It plans as an H100.
/// Where the process has AddressSanitizer, kernels are compiled with it and with UBSan.
Device& device();

}  // namespace nvfuser::emulator
