#pragma once

#include "driver/compiling.h"

namespace nvfuser {

/// Where a kernel was looked for, and the likely reason why each place lacks it, a line for each.
std::string why_missing(const Source& source, std::string_view toolchain, const std::vector<std::string>& releases);

}  // namespace nvfuser
