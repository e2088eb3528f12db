//: rounded_to_float8
// The exponent and fraction bits nearest to a positive number, ties to even. Too large a number overflows them.
template <int FractionBits, int Bias>
inline unsigned rounded_to_float8(float size) {
  constexpr int kDropped = 23 - FractionBits;
  const unsigned bits = bit_cast<unsigned>(size);
  if (bits < unsigned(128 - Bias) << 23) {
    // Adding a number whose last place is the step between subnormals does the rounding.
    constexpr unsigned kAligner = unsigned(128 - Bias + kDropped) << 23;
    return bit_cast<unsigned>(size + bit_cast<float>(kAligner)) - kAligner;
  }
  return (bits - (unsigned(127 - Bias) << 23) + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

//: Float8E4M3
// It has no infinity, so large numbers saturate at 448.
struct Float8E4M3 {
  uint8 bits;

  static Float8E4M3 from(float x) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return {uint8(pair)};
#else
    const unsigned size = x != x ? 0x7f : fabs(x) > 448 ? 0x7e : rounded_to_float8<3, 7>(fabs(x));
    return {uint8((bit_cast<unsigned>(x) >> 24 & 0x80) | size)};
#endif
  }
  template <class To>
  To to() const {
    // Moved into a 16-bit float's fields, it differs only in the exponent's bias.
    const float scaled = half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    return convert<To>((bits & 0x7f) == 0x7f ? not_a_number : scaled * 256);
  }
};

//: Float8E5M2
struct Float8E5M2 {
  uint8 bits;

  static Float8E5M2 from(float x) {
    const unsigned size = x != x ? 0x7f : fabs(x) > 65536 ? 0x7c : rounded_to_float8<2, 15>(fabs(x));
    return {uint8((bit_cast<unsigned>(x) >> 24 & 0x80) | size)};
  }
  template <class To>
  To to() const {
    return convert<To>(half_to_float(bits << 8));
  }
};

//: Float8E8M0
// A power of two: no sign, no zero, and all ones for NaN.
struct Float8E8M0 {
  uint8 bits;

  static Float8E8M0 from(float x) {
    const unsigned size = bit_cast<unsigned>(x) & 0x7fffffff;
    const unsigned exponent = size >> 23;
    // Ties go to the even significand, which is up unless the leading bit is a subnormal's 0.
    return {uint8(exponent == 255 ? 255 : (size + 0x3fffff + (exponent != 0)) >> 23)};
  }
  template <class To>
  To to() const {
    return convert<To>(bits == 255 ? not_a_number : bit_cast<float>(bits == 0 ? 0x400000 : bits << 23));
  }
};
