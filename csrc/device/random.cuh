//: philox
// Philox4x32-10. The key is the seed; the counter's low half is the offset and its high half the position.
struct RandomWords {
  unsigned at[4];

  // It selects the word, because an index unknown at compile time would move the words to local memory.
  unsigned operator[](int i) const { return i < 2 ? (i == 0 ? at[0] : at[1]) : (i == 2 ? at[2] : at[3]); }
};

inline RandomWords philox(uint64 seed, uint64 offset, uint64 position) {
  RandomWords x = {{unsigned(offset), unsigned(offset >> 32), unsigned(position), unsigned(position >> 32)}};
#pragma unroll
  for (unsigned i = 0; i < 10; ++i) {
    // Written in 64 bits, each product costs an addition as well.
    x = {{multiply_high(x.at[2], 0xCD9E8D57U) ^ x.at[1] ^ (unsigned(seed) + i * 0x9E3779B9U), x.at[2] * 0xCD9E8D57U,
          multiply_high(x.at[0], 0xD2511F53U) ^ x.at[3] ^ (unsigned(seed >> 32) + i * 0xBB67AE85U),
          x.at[0] * 0xD2511F53U}};
  }
  return x;
}

//: uniform_float normal_float
// The result is in (0, 1].
inline float positive_float(unsigned word) { return fma(float(word), 0x1p-32f, 0x1p-33f); }

//: uniform_float
inline float uniform_float(RandomWords words, int which) {
  const float value = positive_float(words[which]);
  return value == 1 ? 0 : value;
}

//: uniform_rank
// It orders draws as `uniform_float` does, where the last 128 words round up to 1 and so give 0.
inline unsigned uniform_rank(RandomWords words, int which) { return words[which] + 128; }

//: uniform_double normal_double
// The result is in (0, 1), and comes from the top 52 bits of a pair of words.
inline double uniform_double(RandomWords words, int which) {
  const uint64 bits = uint64(words[2 * which + 1]) << 32 | words[2 * which];
  return (double(bits >> 12) + 0.5) * 0x1p-52;
}

//: box_muller
template <class T>
inline T box_muller(T for_radius, T for_angle, bool is_second) {
  const T angle = T(6.283185307179586) * for_angle;
  return sqrt(-2 * log(for_radius)) * (is_second ? cos(angle) : sin(angle));
}

//: normal_float
inline float normal_float(RandomWords words, int which) {
  return box_muller(positive_float(words[which & 2]), positive_float(words[which | 1]), which & 1);
}

//: normal_double
inline double normal_double(RandomWords words, int which) {
  return box_muller(uniform_double(words, 0), uniform_double(words, 1), which & 1);
}
