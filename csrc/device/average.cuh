//: Average
// This is the accumulator of a mean. A rounded sum over a count can miss the value of equal elements by a few ulp,
// which a norm would magnify. So this also notes which bits are set and which are clear in any element, to see that
// they are equal.
struct Average {
  // It keeps the sum from overflowing.
  static constexpr float kScale = 0x1p-20f;

  float scaled_sum;
  unsigned set_in_any;
  unsigned clear_in_any;

  static Average empty() { return {}; }
  Average merged(float x) const {
    return {fma(x, kScale, scaled_sum), set_in_any | bit_cast<unsigned>(x), clear_in_any | ~bit_cast<unsigned>(x)};
  }
  Average merged(Average other) const {
    return {scaled_sum + other.scaled_sum, set_in_any | other.set_in_any, clear_in_any | other.clear_in_any};
  }
  // `divisor` is the count times kScale, and `inverse` is its reciprocal.
  float mean(float divisor, float inverse) const {
    const float estimate = scaled_sum * inverse;
    const float rounded = fma(fma(-estimate, divisor, scaled_sum), inverse, estimate);
    return (set_in_any & clear_in_any) == 0 ? bit_cast<float>(set_in_any)
           : fabs(estimate) < infinity      ? rounded
                                            : estimate;
  }
};

// A whole warp combines its bits in one instruction, to which copies make no difference.
template <int Stride, int Count, bool IsWholeWarp>
inline Average among_lanes(Average own) {
  const auto either = [](unsigned bits) {
    if constexpr (IsWholeWarp && Count > 1) return warp_or(bits);
    return butterfly<Stride, Count>(bits, [](unsigned a, unsigned b) { return a | b; });
  };
  return {butterfly<Stride, Count>(own.scaled_sum, [](float a, float b) { return a + b; }), either(own.set_in_any),
          either(own.clear_in_any)};
}

template <int Stride, int Count, class Combine>
inline Average butterfly(Average own, Combine) {
  return among_lanes<Stride, Count, Count == 32>(own);
}

template <class Group, int Count, class Combine>
inline Average among_sharers(Average own, Combine) {
  return among_lanes<Group::kStride, Count, Group::kInWarp == 32>(own);
}
