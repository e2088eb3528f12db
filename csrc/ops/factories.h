#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

TensorView* full(const std::vector<Val*>& sizes, Val* fill_value, DataType dtype);
/// start + i * step, where a null `start` is 0 and a null `step` is 1.
TensorView* iota(Val* length, Val* start = nullptr, Val* step = nullptr, DataType dtype = DataType::Int);

/// A Float or Double "random_uniform" in [0, 1) or "random_normal". With no seed and offset it draws from the host's
/// generator.
TensorView* randomOp(std::string_view name, const std::vector<Val*>& sizes, DataType dtype, Val* seed = nullptr,
                     Val* offset = nullptr);

}  // namespace nvfuser
