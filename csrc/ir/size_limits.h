#pragma once

// These limit the size of a fusion. docs/reliability.md states these.

#include <cstdint>

namespace nvfuser {

/// This counts nodes of the IR, of which most ops make one, and an op such as layer_norm a few dozen.
constexpr int64_t kMostExprs = 1'000'000;
/// This limits the inputs, and again the outputs.
constexpr int64_t kMostArguments = 65'536;

}  // namespace nvfuser
