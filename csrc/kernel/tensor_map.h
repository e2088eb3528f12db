#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace nvfuser::kir {

/// How TMA sees a batch of matrices of 16-bit elements. Axes go innermost first. A copy takes one box, with zeros for
/// what lies outside, and lays its rows out in shared memory with the 128-byte swizzle.
struct TensorMap {
  static constexpr int64_t kElementBytes = 2;
  /// The address and the strides must be multiples of this many bytes.
  static constexpr int64_t kAlignment = 16;
  /// A row of a box has this many elements, which is the width of the swizzle.
  static constexpr int64_t kBoxWidth = 64;
  /// The swizzle repeats after this many bytes, so a box starts on a multiple of them.
  static constexpr int64_t kSwizzlePeriod = 1024;

  /// These count bytes. The innermost axis is dense, and has no stride.
  int64_t offset = 0;
  std::array<int64_t, 2> strides{};
  std::array<int64_t, 3> sizes{};
  int64_t box_rows = 0;
};

/// What a kernel takes in place of a pointer. Only the device knows its layout.
struct alignas(128) EncodedTensorMap {
  std::array<std::byte, 128> bytes;
};

using TensorMapEncoder = void (*)(const TensorMap& map, void* first_element, EncodedTensorMap& encoded);

}  // namespace nvfuser::kir
