#pragma once

#include "driver/compiling.h"

namespace nvfuser {

/// The architecture, and the options that decide what a cubin computes. It does not load NVRTC.
std::string nvrtc_toolchain(int architecture);
/// Fills `ptx`, if given, with what the cubin was assembled from.
Binary compile_cubin(const std::string& source, int architecture, DebugInfo debug = DebugInfo::None,
                     std::string* ptx = nullptr, const IsAbandoned& is_abandoned = nullptr);
std::string nvrtc_version();
/// Where the library was found.
std::filesystem::path nvrtc_folder();

}  // namespace nvfuser
