#pragma once

#include <span>

#include "graph/graph.h"
#include "ir/fusion.h"

namespace nvfuser {

/// One argument of a call. It borrows its sizes and strides from the caller's tensor.
struct Argument {
  static constexpr int kCpu = -1;

  bool is_tensor = false;
  PolymorphicValue scalar;
  DataType dtype = DataType::Null;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  void* data = nullptr;
  int device = kCpu;
  /// It is false if `data` gives only the alignment, as when planning without running.
  bool has_address = false;
  /// It is a copy of the caller's tensor, so writing to it would be lost.
  bool is_copy = false;
  /// The host's own name for the tensor.
  void* handle = nullptr;

  /// Returns the alignment of `data` in bytes, up to that of a vector.
  int64_t alignment() const;
};

/// Refuses arguments that differ from what the fusion's inputs declare.
void check_arguments(const Fusion& fusion, std::span<const Argument> arguments);

/// Refuses a tensor whose storage has shrunk under it, to `stored` bytes from its first element on.
void check_storage(size_t position, const Argument& tensor, int64_t stored);

/// Refuses an integer argument that its declared type cannot hold. No signature vouches for that.
void check_range(size_t position, const PolymorphicValue& given, DataType dtype);

/// Where each of the fusion's updates goes. Refuses targets that overlap themselves or each other.
std::vector<Destination> check_destinations(const Fusion& fusion, std::span<const Argument> arguments);

}  // namespace nvfuser
