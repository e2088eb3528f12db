#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

TensorView* full(const std::vector<Val*>& sizes, Val* fill_value, DataType dtype);
/// start + i * step, where a null `start` is 0 and a null `step` is 1.
TensorView* iota(Val* length, Val* start = nullptr, Val* step = nullptr, DataType dtype = DataType::Int);

}  // namespace nvfuser
