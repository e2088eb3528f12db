#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace nvfuser {

/// How TMA sees a tensor. A copy moves one box, which lies densely in shared memory. A load reads zeros for what is
/// outside the tensor. A store drops that, but only in whole units of kAlignment.
struct TensorMap {
  static constexpr size_t kMostDimensions = 5;
  static constexpr int64_t kLongestBox = 256;
  static constexpr int64_t kLongestStep = 8;
  /// The address, the outer strides and a row of the box must be multiples of this many bytes.
  static constexpr int64_t kAlignment = 16;
  /// The widest swizzle repeats after this many bytes.
  static constexpr int64_t kSwizzlePeriod = 1024;

  struct Dimension {
    int64_t size = 1;
    /// It counts bytes. The innermost dimension is dense, and has none.
    int64_t stride = 0;
    int64_t box = 1;
    /// A copy takes every `step`-th element of the box. CUDA calls this the element stride.
    int64_t step = 1;

    int64_t taken() const { return (box + step - 1) / step; }
  };

  int64_t element_bytes = 0;
  /// It counts bytes from the tensor's first element.
  int64_t offset = 0;
  /// The innermost comes first.
  std::vector<Dimension> dimensions;
  /// It is 0, or the bytes in a row of the box: 32, 64 or 128.
  int64_t swizzle_bytes = 0;

  int64_t box_elements() const {
    int64_t elements = 1;
    for (const Dimension& dimension : dimensions) elements *= dimension.taken();
    return elements;
  }
  /// In shared memory, a box starts on a multiple of this many bytes.
  int64_t shared_alignment() const { return swizzle_bytes == 0 ? 128 : 8 * swizzle_bytes; }
};

/// What a kernel takes in place of a pointer. Only the device knows its layout.
struct alignas(128) EncodedTensorMap {
  std::array<std::byte, 128> bytes;
};

using TensorMapEncoder = void (*)(const TensorMap& map, void* first_element, EncodedTensorMap& encoded);

}  // namespace nvfuser
