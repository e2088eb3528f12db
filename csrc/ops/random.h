#pragma once

// Random numbers, from Philox. Without a seed and an offset, the host's default generator gives them.

#include "ir/fusion_guard.h"

namespace nvfuser {

/// The values are in [low, high).
TensorView* uniform(const std::vector<Val*>& sizes, Val* low, Val* high, DataType dtype, Val* seed = nullptr,
                    Val* offset = nullptr);
TensorView* normal(const std::vector<Val*>& sizes, Val* mean, Val* deviation, DataType dtype, Val* seed = nullptr,
                   Val* offset = nullptr);

/// The values are uniform in [0, 1).
TensorView* rand(const std::vector<Val*>& sizes, DataType dtype, Val* seed = nullptr, Val* offset = nullptr);
TensorView* rand_like(TensorView* x, Val* seed = nullptr, Val* offset = nullptr);
/// The values are normal, with mean 0 and deviation 1.
TensorView* randn(const std::vector<Val*>& sizes, DataType dtype, Val* seed = nullptr, Val* offset = nullptr);
TensorView* randn_like(TensorView* x, Val* seed = nullptr, Val* offset = nullptr);

}  // namespace nvfuser
