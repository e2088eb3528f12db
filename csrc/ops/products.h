#pragma once

// Matrix products, which the host runs. The operands have one dtype, which is kept.

#include "ir/fusion_guard.h"

namespace nvfuser {

/// It follows torch.matmul.
TensorView* matmul(TensorView* a, TensorView* b);
/// It follows torch.nn.functional.linear.
TensorView* linear(TensorView* x, TensorView* weight, TensorView* bias = nullptr);

}  // namespace nvfuser
