#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

/// It follows torch.gather: the result has the shape of `index`.
TensorView* gather(TensorView* x, int64_t axis, TensorView* index);
/// It follows torch.take_along_dim: the other axes broadcast, and negative indices count from the end.
TensorView* takeAlongAxis(TensorView* x, TensorView* index, int64_t axis);
/// It follows torch.index_select, with an index of rank 0 or 1.
TensorView* indexSelect(TensorView* x, int64_t axis, TensorView* index);
/// It follows torch.select, with a scalar position.
TensorView* select(TensorView* x, int64_t axis, Val* position);
/// It follows torch.scatter, out of place. `src` is a tensor or a scalar.
TensorView* scatter(TensorView* x, int64_t axis, TensorView* index, Val* src);
/// It follows torch.scatter_add, out of place. If `is_reproducible`, the result's bits are the same on every run, as
/// they are for any scatter in torch's deterministic mode.
TensorView* scatterAdd(TensorView* x, int64_t axis, TensorView* index, Val* src, bool is_reproducible = false);

}  // namespace nvfuser
