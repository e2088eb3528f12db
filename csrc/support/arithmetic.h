#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

namespace nvfuser {

using Shape = std::vector<int64_t>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t floor_mod(int64_t a, int64_t b) { return ((a % b) + b) % b; }
constexpr int64_t ceil_pow2(int64_t a) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a))); }
constexpr int64_t floor_pow2(int64_t a) { return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(a))); }

inline int64_t product(std::span<const int64_t> factors) {
  return std::accumulate(factors.begin(), factors.end(), int64_t{1}, std::multiplies());
}

constexpr size_t hash_combine(size_t seed, size_t value) {
  const size_t mixed = (seed ^ value) * 0x9e3779b97f4a7c15ULL;
  return (mixed ^ (mixed >> 32)) + seed;
}

inline size_t hash_range(size_t seed, const auto& numbers) {
  for (const auto number : numbers) seed = hash_combine(seed, static_cast<size_t>(number) + 1);
  return seed;
}

inline std::optional<int64_t> as_whole(double number) {
  return number == std::trunc(number) && std::abs(number) < 0x1p63 ? std::optional(static_cast<int64_t>(number))
                                                                   : std::nullopt;
}

}  // namespace nvfuser
