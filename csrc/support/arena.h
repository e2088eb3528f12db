#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>

namespace nvfuser {

/// Memory for the containers of one pass, which is all freed together. A small graph needs none from the heap.
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena() : monotonic_buffer_resource(&first_, sizeof first_) {}

 private:
  alignas(std::max_align_t) std::array<std::byte, 8192> first_;
};

}  // namespace nvfuser
