#pragma once

#include "ir/fusion_guard.h"

namespace nvfuser {

struct LibraryResult {
  std::vector<Val*> sizes;
  DataType dtype;
  /// The operand whose order in memory it has, or -1 for row-major.
  int64_t like;
};

/// An op that the host computes, such as a matrix product. It is a segment of its own.
std::vector<TensorView*> libraryCall(const std::string& name, const std::vector<Val*>& operands,
                                     const std::vector<LibraryResult>& results);

}  // namespace nvfuser
