#pragma once

// Arithmetic that the rows of elementwise.def do on the host, with the same results as kernels.

#include <cmath>
#include <numeric>
#include <optional>

#include "ir/type.h"

namespace nvfuser::host {

/// It is empty where the host leaves the result to the kernel.
using Answer = std::optional<PolymorphicValue>;

inline Answer only_if(bool holds, PolymorphicValue value) { return holds ? Answer(value) : std::nullopt; }

// Integers wrap around, which only unsigned ones do in C++.
inline uint64_t bits(int64_t value) { return static_cast<uint64_t>(value); }
inline int64_t wrapped(uint64_t value) { return static_cast<int64_t>(value); }

inline int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  for (uint64_t factor = base, rest = exponent; rest != 0; factor *= factor, rest >>= 1) {
    if (rest & 1) result *= factor;
  }
  return wrapped(result);
}

inline Answer quotient(int64_t a, int64_t b) {
  if (b == 0) return std::nullopt;
  return b == -1 ? wrapped(-bits(a)) : a / b;
}

inline Answer truncated_remainder(int64_t a, int64_t b) {
  if (b == 0) return std::nullopt;
  return b == -1 ? 0 : a % b;
}

inline Answer floored_remainder(int64_t a, int64_t b) {
  if (b == 0) return std::nullopt;
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline Answer common_divisor(int64_t a, int64_t b) { return a >= 0 && b >= 0 ? Answer(std::gcd(a, b)) : std::nullopt; }
inline Answer shifted_left(int64_t a, int64_t b) { return bits(b) < 64 ? Answer(wrapped(bits(a) << b)) : std::nullopt; }
inline Answer shifted_right(int64_t a, int64_t b) { return bits(b) < 64 ? Answer(a >> b) : std::nullopt; }

/// NaN and the order of signed zeros are left to the kernel.
inline bool are_ordered(double a, double b) { return a < b || a > b || (a == b && std::signbit(a) == std::signbit(b)); }

}  // namespace nvfuser::host
