#include "graph/host_arithmetic.h"

#include <cmath>
#include <numeric>

#include "support/arithmetic.h"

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

Answer function_of_reals(std::string_view op, double a, double b) {
  if (op == "acos") return std::acos(a);
  if (op == "acosh") return std::acosh(a);
  if (op == "asin") return std::asin(a);
  if (op == "asinh") return std::asinh(a);
  if (op == "atan") return std::atan(a);
  if (op == "atanh") return std::atanh(a);
  if (op == "cos") return std::cos(a);
  if (op == "cosh") return std::cosh(a);
  if (op == "erf") return std::erf(a);
  if (op == "erfc") return std::erfc(a);
  if (op == "exp") return std::exp(a);
  if (op == "exp2") return std::exp2(a);
  if (op == "expm1") return std::expm1(a);
  if (op == "log") return std::log(a);
  if (op == "log10") return std::log10(a);
  if (op == "log1p") return std::log1p(a);
  if (op == "log2") return std::log2(a);
  if (op == "sin") return std::sin(a);
  if (op == "sinh") return std::sinh(a);
  if (op == "tan") return std::tan(a);
  if (op == "tanh") return std::tanh(a);
  if (op == "atan2") return std::atan2(a, b);
  if (op == "pow") return std::pow(a, b);
  if (op == "rsqrt") return 1 / std::sqrt(a);
  if (op == "sigmoid") return 1 / (1 + std::exp(-a));
  if (op == "frac") return a - std::trunc(a);
  if (op == "relu") return std::max(a, 0.0);
  if (op == "sign") return static_cast<double>((a > 0) - (a < 0));
  if (op == "remainder") return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
  return std::nullopt;
}

}  // namespace

Answer approximate_on_host(std::string_view op, std::span<const PolymorphicValue> operands, DataType result) {
  if (Answer exact = compute_on_host(op, operands, result)) return exact;
  const auto* a = std::get_if<double>(&operands.front());
  const auto* b = std::get_if<double>(&operands.back());
  const Answer answer = a && b && !isNarrowFloat(result) ? function_of_reals(op, *a, *b) : std::nullopt;
  return answer ? Answer(convertValue(*answer, result)) : std::nullopt;
}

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
