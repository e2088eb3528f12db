#pragma once

// How large a fusion may be. docs/reliability.md states these.

#include <cstdint>

namespace nvfuser {

/// Nodes of the IR, of which most ops make one, and an op such as layer_norm a few dozen.
constexpr int64_t kMostExprs = 1'000'000;
/// For the inputs, and again for the outputs.
constexpr int64_t kMostArguments = 65'536;

}  // namespace nvfuser
