#pragma once

#include <string>
#include <vector>

namespace nvfuser {

/// Names the folders of Python's `sys.path`, where NVIDIA's pip packages may be.
void set_package_folders(std::vector<std::string> folders);

/// Loads the first NVRTC that it finds and that the driver can run, or raises an error that lists where it looked.
void* open_nvrtc();

}  // namespace nvfuser
