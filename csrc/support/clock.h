#pragma once

#include <chrono>

namespace nvfuser {

/// When some work was done, in seconds on the clock of Python's `time.monotonic`.
struct Period {
  double start = 0;
  double end = 0;

  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

}  // namespace nvfuser
