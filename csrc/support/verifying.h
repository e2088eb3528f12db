#pragma once

#include "support/environment.h"

namespace nvfuser {

/// Whether each IR is checked after every pass, as the tests ask by setting NVFUSER_VERIFY.
inline bool is_verifying() {
  static const bool is_set = !environment("NVFUSER_VERIFY").empty();
  return is_set;
}

}  // namespace nvfuser
