//: Unsigned
// This type is wide enough for T, and is not promoted back to a signed one. Signed overflow would be undefined, and
// torch wraps.
template <class T>
struct UnsignedFor {
  using Type = decltype(T() + 0U);
};
template <>
struct UnsignedFor<int64> {
  using Type = uint64;
};
template <class T>
using Unsigned = typename UnsignedFor<T>::Type;

//: wrapping_add
template <class T>
inline T wrapping_add(T a, T b) {
  return T(Unsigned<T>(a) + Unsigned<T>(b));
}

//: wrapping_sub
template <class T>
inline T wrapping_sub(T a, T b) {
  return T(Unsigned<T>(a) - Unsigned<T>(b));
}

//: wrapping_mul
template <class T>
inline T wrapping_mul(T a, T b) {
  return T(Unsigned<T>(a) * Unsigned<T>(b));
}

//: wrapping_neg
template <class T>
inline T wrapping_neg(T x) {
  return T(-Unsigned<T>(x));
}

//: magnitude
template <class T>
inline T magnitude(T x) {
  return x < T(0) ? wrapping_neg(x) : x;
}

//: complement
template <class T>
inline T complement(T x) {
  return is_same<T, bool> ? T(!x) : T(~Unsigned<T>(x));
}

//: maximum
template <class T>
inline T maximum(T a, T b) {
  if constexpr (is_same<T, float> || is_same<T, double>) {
    if (a == b) return a == 0 ? a + b : a;  // +0 is the larger zero, in either order
  }
  return a > b || a != a ? a : b;
}

//: minimum
template <class T>
inline T minimum(T a, T b) {
  if constexpr (is_same<T, float> || is_same<T, double>) {
    if (a == b) return a == 0 ? -(-a - b) : a;
  }
  return a < b || a != a ? a : b;
}

//: at_least_zero
template <class T>
inline T at_least_zero(T x) {
  return maximum(x, T(0));
}

//: has_sign_bit
inline bool has_sign_bit(float x) { return bit_cast<int>(x) < 0; }
inline bool has_sign_bit(double x) { return bit_cast<int64>(x) < 0; }

//: truncated_quotient truncated_remainder
// Dividing by 0 gives 0, and the lowest integer over -1 wraps, so that neither can trap.
template <class T>
inline bool is_minus_one(T x) {
  return x < T(0) && x == T(-1);
}

//: truncated_quotient
template <class T>
inline T truncated_quotient(T a, T b) {
  return b == T(0) ? T(0) : is_minus_one(b) ? wrapping_neg(a) : T(a / b);
}

//: truncated_remainder
template <class T>
inline T truncated_remainder(T a, T b) {
  return b == T(0) || is_minus_one(b) ? T(0) : T(a % b);
}

//: floored
// Gives a truncated remainder the sign of the divisor.
template <class T>
inline T floored(T rest, T divisor) {
  return rest != T(0) && (rest < T(0)) != (divisor < T(0)) ? T(rest + divisor) : rest;
}

//: common_divisor
template <class T>
inline T common_divisor(T a, T b) {
  a = magnitude(a);
  b = magnitude(b);
  while (a != 0) {
    const T rest = truncated_remainder(b, a);
    b = a;
    a = rest;
  }
  return b;
}

//: integer_power
template <class T>
inline T integer_power(T base, T exponent) {
  if (exponent < T(0)) return base == T(1) || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
  T result = 1;
  for (Unsigned<T> rest = exponent; rest != 0; rest >>= 1) {
    if (rest & 1) result = wrapping_mul(result, base);
    base = wrapping_mul(base, base);
  }
  return result;
}

//: shift_left
template <class T>
inline T shift_left(T a, T bits) {
  return uint64(bits) < 8 * sizeof(T) ? T(Unsigned<T>(a) << bits) : T(0);
}

//: shift_right
template <class T>
inline T shift_right(T a, T bits) {
  return uint64(bits) < 8 * sizeof(T) ? T(a >> bits) : T(a < T(0) ? -1 : 0);
}

//: shift_right_logical
template <class T>
inline T shift_right_logical(T a, T bits) {
  constexpr Unsigned<T> kOwnBits = ~Unsigned<T>(0) >> 8 * (sizeof(Unsigned<T>) - sizeof(T));
  return uint64(bits) < 8 * sizeof(T) ? T((Unsigned<T>(a) & kOwnBits) >> bits) : T(0);
}

//: interpolate
// It interpolates from the nearer end, so that both ends are exact.
template <class T>
inline T interpolate(T start, T end, T weight) {
  return fabs(weight) < T(0.5) ? fma(weight, end - start, start) : fma(weight - 1, end - start, end);
}

//: out_of_line
// All calls of a function share this one copy of it.
template <class T>
T copy_of(T x);
template <class T, T (*Function)(T)>
__attribute__((noinline)) T out_of_line(T x) {
  return Function(x);
}
template <class T, T (*Function)(T, T)>
__attribute__((noinline)) T out_of_line(T a, T b) {
  return Function(a, b);
}

//: hardware_exp
// The instruction flushes subnormal results to 0, which a later product would show. The square root of one is normal.
inline float hardware_exp(float x) {
  const float root = hardware_exp2(x * 0.7213475204f);
  return root * root;
}

//: hardware_erf
// The polynomial is a minimax fit of log2(erfc(x)) / x. Near zero the subtraction would cancel.
inline float hardware_erf(float x) {
  const float size = fabs(x);
  const float slope =
      fma(fma(fma(fma(-0.0029421244f, size, 0.029633036f), size, -0.14878061f), size, -0.91842818f), size, -1.6279038f);
  // Within the conditional, the instruction would make a branch of it for each element.
  const float away_from_zero = copysign(1 - hardware_exp2(size * slope), x);
  return size < 0.01f ? 1.1283604f * x : away_from_zero;
}

//: hardware_sigmoid
// A quarter of the divisor has a normal reciprocal wherever the divisor is finite.
inline float hardware_sigmoid(float x) {
  return 0.25f * hardware_reciprocal_of_normal(0.25f + hardware_exp2(fma(x, -1.442695041f, -2.0f)));
}
