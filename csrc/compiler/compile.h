#pragma once

#include "compiler/options.h"
#include "runtime/program.h"

namespace nvfuser {

/// The whole compiler: from a fusion and the signature of a call to a launch plan.
Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Stream stream, Host& host);

}  // namespace nvfuser
