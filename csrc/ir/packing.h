#pragma once

#include "ir/tensor_view.h"

namespace nvfuser {

inline bool isPacked(const Val& value) { return value.isA<TensorView>() && value.dtype() == DataType::Float4_e2m1fn; }

/// The axis of a Float4 tensor along which neighbours share a byte, if it is an argument, a result or an operand of a
/// library call. That is the innermost one of a declared layout, which ops that keep their operand's axes pass on, and
/// otherwise the last. It refuses a tensor that has no axis to pair elements along.
int64_t packedAxis(const TensorView& tensor);

}  // namespace nvfuser
