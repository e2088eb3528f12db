#pragma once

#include <cstdint>

namespace nvfuser {

/// Tensor cores read block scales in tiles of this many rows and columns.
constexpr int64_t kScaleTileRows = 128;
constexpr int64_t kScaleTileColumns = 4;

}  // namespace nvfuser
