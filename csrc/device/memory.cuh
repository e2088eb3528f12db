//: shared_memory
template <class T>
inline T* shared_memory(int byte_offset) {
  return reinterpret_cast<T*>(shared_base() + byte_offset);
}

//: Packed
// Narrow elements, two or four to a register.
template <class T, int N>
struct Packed {
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kBits = 8 * sizeof(T);
  unsigned words[N / kPerWord];

  T operator[](int i) const {
    const unsigned bits = words[i / kPerWord] >> i % kPerWord * kBits;
    if constexpr (kBits == 16) {
      return bit_cast<T>(static_cast<unsigned short>(bits));
    } else {
      return bit_cast<T>(static_cast<unsigned char>(bits));
    }
  }

  void set(int i, T element) {
    unsigned bits = 0;
    memcpy(&bits, &element, sizeof element);
    const int shift = i % kPerWord * kBits;
    words[i / kPerWord] = (words[i / kPerWord] & ~(((1U << kBits) - 1) << shift)) | bits << shift;
  }
};

//: load_vector
template <int Width, class T, class Registers>
inline void load_vector(const T* address, Registers& registers, int first) {
  constexpr int kWords = Width * sizeof(T) / 4;
  if constexpr (sizeof(T) < 4) {
    load_words<kWords>(address, &registers.words[first * int(sizeof(T)) / 4]);
  } else {
    unsigned words[kWords];
    load_words<kWords>(address, words);
    memcpy(&registers[first], words, sizeof words);
  }
}

//: store_vector
template <int Width, class T, class Wide>
inline void store_vector(T* address, const Wide* registers, int first) {
  constexpr int kWords = Width * sizeof(T) / 4;
  unsigned words[kWords];
  if constexpr (sizeof(T) == 2 && !is_same<T, Wide>) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = T::pack(registers[first + 2 * i], registers[first + 2 * i + 1]);
  } else {
    T elements[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) elements[i] = convert<T>(registers[first + i]);
    memcpy(words, elements, sizeof words);
  }
  store_words<kWords>(address, words);
}
