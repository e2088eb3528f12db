#pragma once

#include "kernel/loop_ir.h"

namespace nvfuser::kir {

/// Moves values and tests out of the loops that they do not depend on.
Kernel hoist(Kernel kernel);

/// Turns each vector loop that copies between memory and registers into the widest accesses that it can prove aligned.
/// A test that differs by element is made once for the whole vector, with the loop kept for vectors that fail it. A
/// guarded load may fill the elements that fail with anything. Other vector loops are unrolled. Expects `hoist` to have
/// run.
Kernel vectorize(Kernel kernel);

/// Names, ahead of each loop, the part of an offset that divides and does not change in it. The CUDA compiler would
/// divide again under each iteration's test. Expects `vectorize` to have run.
Kernel share_divisions(Kernel kernel);

/// Puts a barrier wherever a buffer that threads share is read after a write, or written after a read. A cluster's
/// buffers need only their mbarriers initialised. Assumes that every thread makes the same iterations of a loop that
/// uses such a buffer.
Kernel place_barriers(Kernel kernel);

/// Throws InternalError unless names and buffers are in scope where they are used, only outputs are written, barriers
/// stand where whole blocks reach them, and a kernel with programmatic dependent launch waits on every path, having at
/// most prefetched tensors before that.
void verify(const Kernel& kernel);

}  // namespace nvfuser::kir
