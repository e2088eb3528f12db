#include "passes/host_arithmetic.h"

#include <cmath>
#include <numeric>

#include "index/arithmetic.h"

namespace nvfuser {
namespace {

using Answer = std::optional<PolymorphicValue>;

template <class T>
Answer compare(std::string_view op, T a, T b) {
  if (op == "eq") return a == b;
  if (op == "ne") return a != b;
  if (op == "lt") return a < b;
  if (op == "le") return a <= b;
  if (op == "gt") return a > b;
  if (op == "ge") return a >= b;
  return std::nullopt;
}

uint64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  for (uint64_t factor = base, rest = exponent; rest != 0; factor *= factor, rest >>= 1) {
    if (rest & 1) result *= factor;
  }
  return result;
}

Answer on_integers(std::string_view op, int64_t a, int64_t b, bool is_bool) {
  const auto wrapped = [](uint64_t value) { return static_cast<int64_t>(value); };
  const auto bits = static_cast<uint64_t>(a);
  if (op == "add") return wrapped(bits + b);
  if (op == "sub") return wrapped(bits - b);
  if (op == "mul") return wrapped(bits * b);
  if (op == "neg" || (op == "div" && b == -1)) return wrapped(-bits);
  if (op == "abs") return wrapped(a < 0 ? -bits : bits);
  if (op == "pow") return wrapped(power(a, b));
  if (op == "gcd" && a >= 0 && b >= 0) return std::gcd(a, b);
  if (op == "sign") return int64_t{(a > 0) - (a < 0)};
  if (op == "relu") return std::max<int64_t>(a, 0);
  if (op == "maximum") return std::max(a, b);
  if (op == "minimum") return std::min(a, b);
  if (op == "ceil" || op == "floor" || op == "trunc" || op == "round") return a;
  if (op == "bitwise_and" || op == "logical_and") return a & b;
  if (op == "bitwise_or" || op == "logical_or") return a | b;
  if (op == "bitwise_xor") return a ^ b;
  if (op == "bitwise_not") return is_bool ? a ^ 1 : ~a;
  if (op == "logical_not") return a == 0;
  if (op == "bitwise_left_shift" && 0 <= b && b < 64) return wrapped(bits << b);
  if (op == "bitwise_right_shift" && 0 <= b && b < 64) return a >> b;
  if (op == "div" && b != 0) return a / b;
  if ((op == "mod" || op == "fmod" || op == "remainder") && b != 0) {
    const int64_t rest = b == -1 ? 0 : a % b;
    return op == "remainder" && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
  return compare(op, a, b);
}

// Rounding a double result to Float gives the correctly rounded Float result for each of these.
Answer on_reals(std::string_view op, double a, double b) {
  if (op == "add") return a + b;
  if (op == "sub") return a - b;
  if (op == "mul") return a * b;
  if (op == "div" || op == "truediv") return a / b;
  if (op == "reciprocal") return 1 / a;
  if (op == "sqrt") return std::sqrt(a);
  if (op == "neg") return -a;
  if (op == "abs") return std::abs(a);
  if (op == "ceil") return std::ceil(a);
  if (op == "floor") return std::floor(a);
  if (op == "trunc") return std::trunc(a);
  if (op == "round") return std::nearbyint(a);
  if (op == "fmod") return std::fmod(a, b);
  if (op == "remainder" && a >= 0 && b > 0) return std::fmod(a, b);
  // NaN and the order of signed zeros are left to the kernel.
  const bool is_ordered = a < b || a > b || (a == b && std::signbit(a) == std::signbit(b));
  if (op == "maximum" && is_ordered) return std::max(a, b);
  if (op == "minimum" && is_ordered) return std::min(a, b);
  return compare(op, a, b);
}

}  // namespace

Answer compute_on_host(std::string_view op, std::span<const PolymorphicValue> operands, DataType result) {
  if (isNarrowFloat(result) || result == DataType::UInt64) return std::nullopt;
  const auto as = [](DataType type, const PolymorphicValue& value) { return convertValue(value, type); };
  const PolymorphicValue& a = operands.front();
  const PolymorphicValue& b = operands.back();
  Answer answer;
  if (op == "cast" || op == "set") {
    answer = a;
  } else if (op == "where") {
    answer = operands[std::get<bool>(a) ? 1 : 2];
  } else if (kindOf(a) <= TypeKind::Integer) {
    answer = on_integers(op, std::get<int64_t>(as(DataType::Int, a)), std::get<int64_t>(as(DataType::Int, b)),
                         result == DataType::Bool);
  } else if (kindOf(a) == TypeKind::Floating) {
    answer = on_reals(op, std::get<double>(a), std::get<double>(b));
  }
  return answer ? Answer(as(result, *answer)) : std::nullopt;
}

}  // namespace nvfuser
