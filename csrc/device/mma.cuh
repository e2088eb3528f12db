//: multiply_fragments
// Adds 32 terms to each of a warp's 16 x 8 sums. A lane has 8 elements of two weight rows, `upper` and `lower`, and the
// same 8 of a row of the input. The hardware pairs them off in another order, which a sum does not mind.
template <class T>
inline void multiply_fragments(float* sums, const int* upper, const int* lower, const int* input) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma_16x8x16<is_same<T, BFloat16>>(
        sums, {unsigned(upper[i]), unsigned(lower[i]), unsigned(upper[i + 1]), unsigned(lower[i + 1])},
        {unsigned(input[i]), unsigned(input[i + 1])});
  }
}

//: pair_of
template <class T>
inline unsigned pair_of(T low, T high) {
  return low.bits | unsigned(high.bits) << 16;
}

//: PairOf
// Constants that fill both halves of a register.
template <class T>
struct PairOf {
  static constexpr bool kIsBFloat16 = is_same<T, BFloat16>;
  static constexpr int kFractionBits = kIsBFloat16 ? 7 : 10;
  static constexpr int kBias = kIsBFloat16 ? 127 : 15;

  static constexpr unsigned bits(unsigned half) { return half * 0x10001; }
  static constexpr unsigned power_of_two(int exponent) { return bits(unsigned(kBias + exponent) << kFractionBits); }
  // The number must be one that T holds.
  static constexpr unsigned whole(int number) {
    if (number <= 0) return number == 0 ? 0 : whole(-number) | bits(0x8000);
    int exponent = 0;
    while (number >> (exponent + 1) != 0) ++exponent;
    return power_of_two(exponent) | bits((unsigned(number) << kFractionBits >> exponent) % (1 << kFractionBits));
  }
};

//: multiply_pairs
template <class T>
inline unsigned multiply_pairs(unsigned a, unsigned b) {
  return fma_pairs<PairOf<T>::kIsBFloat16>(a, b, PairOf<T>::bits(0x8000));  // adding -0 keeps the sign of a zero
}

//: field_as_float
// Converts the lowest bits of a word, by making them the fraction of a number whose last place is 1.
template <int Bits, bool IsSigned, int Offset>
inline float field_as_float(unsigned word) {
  constexpr int kSign = IsSigned ? 1 << (Bits - 1) : 0;
  return bit_cast<float>(masked_xor(word, (1 << Bits) - 1, 0x4b000000 | kSign)) + float(Offset - kSign - (1 << 23));
}

//: fields_as_pair
// Does the same for the lowest bits of each half. The results must lie within 256 of zero.
template <class T, int Bits, bool IsSigned, int Offset>
inline unsigned fields_as_pair(unsigned word) {
  using Pair = PairOf<T>;
  constexpr unsigned kOne = Pair::power_of_two(0);
  constexpr unsigned kMagic = Pair::power_of_two(Pair::kFractionBits);
  constexpr int kSign = IsSigned ? 1 << (Bits - 1) : 0;
  const auto plus = [](unsigned a, unsigned b) { return fma_pairs<Pair::kIsBFloat16>(a, kOne, b); };
  constexpr bool kFits = Bits <= Pair::kFractionBits;
  constexpr int kRest = kFits ? Offset - kSign : Offset + 128 - kSign;
  constexpr unsigned kRestPair = Pair::whole(kRest);
  unsigned pair;
  if constexpr (kFits) {
    const unsigned raised = masked_xor(word, Pair::bits((1 << Bits) - 1), kMagic | Pair::bits(kSign));
    if constexpr (kRest >= -128 && kRest <= 128) {
      constexpr unsigned kLowering = Pair::whole(kRest - (1 << Pair::kFractionBits));
      return plus(raised, kLowering);
    }
    pair = plus(raised, kMagic | Pair::bits(0x8000));
  } else {
    // bfloat16 has room for seven bits. The eighth doubles the number that is taken off, from 128 to 256.
    pair = plus(masked_xor(word, Pair::bits(0x7f), kMagic),
                masked_xor(word, Pair::bits(0x80), kMagic | Pair::bits(IsSigned ? 0x8000 : 0x8080)));
  }
  return kRest == 0 ? pair : plus(pair, kRestPair);
}

//: float8_as_pair
// Converts the Float8E4M3 in the lowest byte of each half. Moved into a 16-bit float's fields, it differs only in the
// exponent's bias, and in its NaN.
template <class T>
inline unsigned float8_as_pair(unsigned word) {
  using Pair = PairOf<T>;
  const unsigned size = word & Pair::bits(0x7f);
  const unsigned if_nan = ((size + Pair::bits(1)) & Pair::bits(0x80)) * (Pair::kIsBFloat16 ? 0xff : 0xf8);
  const unsigned moved = (word & Pair::bits(0x80)) << 8 | size << (Pair::kFractionBits - 3) | if_nan;
  return multiply_pairs<T>(moved, Pair::power_of_two(Pair::kBias - 7));
}
