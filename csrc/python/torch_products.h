#pragma once

// Torch's matrix products on raw memory, through its stable C interface. That makes no Python object and keeps the GIL.

#include "runtime/bound_launch.h"

namespace nvfuser::python {

struct TorchProduct {
  struct Matrix {
    Place place;
    TensorLayout layout;
  };

  /// It is "mm", "addmm" or "bmm".
  std::string name;
  /// The result comes first, and then the operands in torch's order.
  std::vector<Matrix> matrices;

  /// Runs it on torch's current stream, and returns whether torch did so. The interface passes on no exception.
  [[nodiscard]] bool run(std::span<char* const> buffers, int device) const;
};

/// Makes a stream torch's current one for as long as the result lives.
std::shared_ptr<void> on_stream(void* stream, int device);

}  // namespace nvfuser::python
