#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

TensorView* full(const std::vector<Val*>& sizes, Val* fill_value, DataType dtype);
TensorView* zeros(const std::vector<Val*>& sizes, DataType dtype);
TensorView* ones(const std::vector<Val*>& sizes, DataType dtype);
/// The result has the sizes and the dtype of `x`.
TensorView* full_like(TensorView* x, Val* fill_value);
TensorView* zeros_like(TensorView* x);
TensorView* ones_like(TensorView* x);
/// start + i * step, where a null `start` is 0 and a null `step` is 1.
TensorView* iota(Val* length, Val* start = nullptr, Val* step = nullptr, DataType dtype = DataType::Int);

}  // namespace nvfuser
