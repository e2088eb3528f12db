#pragma once

#include "graph/arguments.h"

namespace nvfuser {

/// The addresses from a tensor's first byte to just past its last. It is empty if the tensor has no memory.
struct Footprint {
  explicit Footprint(const Argument& tensor);
  bool meets(const Footprint& other) const { return begin < other.end && other.begin < end && device == other.device; }

  int64_t begin = 0;
  int64_t end = 0;
  int device;
};

/// The pairs of tensors whose footprints meet, each in both orders, sorted. It takes n log n steps unless many do.
std::vector<std::pair<size_t, size_t>> pairs_that_meet(std::span<const Argument> tensors);

// These two are exact, except that they give up and say yes on layouts too tangled to search.
bool shares_elements(const Argument& a, const Argument& b);
bool overlaps_itself(const Argument& tensor);

}  // namespace nvfuser
