#pragma once

namespace nvfuser {

/// Loads the first NVRTC that it finds and that the driver can run, or raises an error that lists where it looked.
void* open_nvrtc();

}  // namespace nvfuser
