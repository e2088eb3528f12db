#pragma once

#include <string>
#include <string_view>

namespace nvfuser::kir {

/// A complete translation unit: the parts of csrc/device that the kernel uses, then the kernel.
std::string with_device_library(std::string_view kernel);

}  // namespace nvfuser::kir
