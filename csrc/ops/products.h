#pragma once

// Matrix products, which the host runs. The operands have one dtype, which is kept.

#include "ir/fusion_guard.h"

namespace nvfuser {

/// As torch.matmul.
TensorView* matmul(TensorView* a, TensorView* b);
/// As torch.nn.functional.linear.
TensorView* linear(TensorView* x, TensorView* weight, TensorView* bias = nullptr);

}  // namespace nvfuser
