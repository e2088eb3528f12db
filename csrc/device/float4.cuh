//: Float4E2M1
// The codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. Larger numbers saturate, and NaN gives 6.
struct Float4E2M1 {
  uint8 bits;

  static Float4E2M1 from(float x) {
    // The code grows with the size along three lines, and is the least of them. At 2^23 each is rounded to an integer,
    // ties to even.
    constexpr float kAligner = 8388608;
    const float clamped = fmax(fmin(x, 6.0f), -6.0f);
    const float size = fabs(clamped);
    const float code = fmin(fmin(fma(size, 2.0f, kAligner), size + (kAligner + 2)), fma(size, 0.5f, kAligner + 4));
    return {uint8((bit_cast<unsigned>(clamped) >> 28 & 8) | bit_cast<unsigned>(code))};
  }
  static Float4E2M1 in_pair(uint8 pair, int position) { return {uint8(pair >> 4 * position & 15)}; }
  uint8 placed_in_pair(int position) const { return uint8(bits << 4 * position); }
  template <class To>
  To to() const {
    // Moved into a 16-bit float's fields, it differs only in the exponent's bias.
    return convert<To>(half_to_float((bits & 8) << 12 | (bits & 7) << 9) * 16384);
  }
};

//: power_of_two_above
// The least Float8E8M0 that is not below a number without a sign, or else the largest.
inline float power_of_two_above(float x) {
  const unsigned bits = bit_cast<unsigned>(fmin(x, 0x1p127f));
  return x <= 0x1p-127f ? 0x1p-127f : bit_cast<float>((bits + 0x7fffff) & 0x7f800000);
}

//: tiled_row_start
// Where a row of a group's scales starts among tiles of 128 x 4. A row ahead of its group has no place.
inline int64 tiled_row_start(int row, int first_row, int first_padded_row, int64 columns) {
  const unsigned own = unsigned(row) - unsigned(first_row);
  if (row < first_row) return -1;
  return (int64(first_padded_row) + own / 128 * 128) * columns + own % 32 * 16 + own % 128 / 32 * 4;
}
