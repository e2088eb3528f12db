#pragma once

#include "passes/arguments.h"

namespace nvfuser {

/// Whether the stretches of memory from each tensor's first byte to its last meet.
bool spans_meet(const Argument& a, const Argument& b);

// These two are exact, except that they give up and say yes on layouts too tangled to search.
bool shares_elements(const Argument& a, const Argument& b);
bool overlaps_itself(const Argument& tensor);

}  // namespace nvfuser
