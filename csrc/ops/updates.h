#pragma once

// Support for ops that write to an input of the fusion. Several may write to one input, each after the last.

#include "ir/fusion_guard.h"

namespace nvfuser {

/// The input that `x` is, or is a cast of; otherwise null.
TensorView* input_behind(TensorView* x);
/// What an earlier op writes to this input, or else the input. An alias that the user declared does not count.
TensorView* latest_value(TensorView* input);
/// Writes `value` in place of latest_value(input), so it should be computed from that.
void update_input(TensorView* value, TensorView* input);

}  // namespace nvfuser
