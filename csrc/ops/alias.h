#pragma once

// Ops that compute nothing: they only say where each element comes from.

#include "ir/fusion_guard.h"

namespace nvfuser {

Val* size(TensorView* x, int64_t axis);
std::vector<Val*> shape(TensorView* x);

/// It takes one flag for each output axis, and true inserts an axis of size 1.
TensorView* broadcast(TensorView* x, const std::vector<bool>& is_broadcast_dim);
/// A size of -1 keeps an axis. Extra sizes add axes in front.
TensorView* expand(TensorView* x, const std::vector<Val*>& sizes);
TensorView* expand_as(TensorView* x, TensorView* other);
/// Axis i becomes axis `broadcast_dims[i]` of a result with these sizes.
TensorView* broadcast_in_dim(TensorView* x, const std::vector<Val*>& sizes, const std::vector<int64_t>& broadcast_dims);
TensorView* permute(TensorView* x, const std::vector<int64_t>& new2old);
TensorView* transpose(TensorView* x, int64_t a, int64_t b);
/// The tensor must have rank 2 or less.
TensorView* transpose(TensorView* x);
TensorView* unsqueeze(TensorView* x, int64_t axis);
TensorView* squeeze(TensorView* x, const std::vector<int64_t>& axes, bool squeeze_expanded = false);
/// At most one size is -1, which takes what the others leave.
TensorView* reshape(TensorView* x, const std::vector<Val*>& sizes);
/// `old_sizes` are those of `x`, whatever it declares: they and `new_sizes` hold the same number of elements.
TensorView* reshape(TensorView* x, const std::vector<int64_t>& old_sizes, const std::vector<int64_t>& new_sizes);
/// Makes one axis of those from `first` to `last`.
TensorView* flatten(TensorView* x, int64_t first = 0, int64_t last = -1);

/// A null field stands for 0, the size of the axis, and 1.
struct Slice {
  Val* start = nullptr;
  Val* stop = nullptr;
  Val* step = nullptr;
};

/// Negative bounds count from the end and all are clamped to the axis, unless `manual_normalization`.
TensorView* slice(TensorView* x, const std::vector<Slice>& ranges, bool manual_normalization = false);
/// This form has steps of 1.
TensorView* slice(TensorView* x, const std::vector<int64_t>& starts, const std::vector<int64_t>& stops);
/// Widths are (before, after) pairs, last axis first; negative ones trim. The default `value` is 0.
TensorView* pad(TensorView* x, const std::vector<Val*>& pad_widths, Val* value = nullptr);
TensorView* cat(const std::vector<TensorView*>& pieces, int64_t axis);
/// A copy laid out densely in this order, where 0 marks the fastest axis.
TensorView* stride_order(TensorView* x, const std::vector<int64_t>& order);

}  // namespace nvfuser
