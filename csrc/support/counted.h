#pragma once

#include <concepts>

#include "support/require.h"

namespace nvfuser {

/// Returns "1 row" or "2 rows".
std::string counted(std::integral auto count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

}  // namespace nvfuser
