#pragma once

#include "ir/fusion.h"

namespace nvfuser {

/// What Fusion::printKernel prints. It needs neither a GPU nor NVRTC.
std::string kernel_text(const Fusion& fusion, const CompileParams& compile_params);

}  // namespace nvfuser
