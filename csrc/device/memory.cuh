//: shared_memory
template <class T>
inline T* shared_memory(int byte_offset) {
  return reinterpret_cast<T*>(shared_base() + byte_offset);
}

//: stage_of
// The persistent tiles have places of their own, and the rest cycle through the pipeline stages.
template <int PersistentTiles, int Stages, class Position>
inline int stage_of(Position position) {
  return position < PersistentTiles ? int(position)
                                    : PersistentTiles + int(unsigned(position - PersistentTiles) % Stages);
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
    if constexpr (is_same<T, bool>) {
      return (bits & 0xff) != 0;
    } else if constexpr (kBits == 16) {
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

//: Ragged
// An aligned vector, of which only some elements belong to the tensor.
struct Ragged {
  template <int N>
  static void load(const void* address, unsigned* words) {
    load_words_past_ends<N>(address, words);
  }
};

//: Shifted
// A vector at any address, cut out of the aligned pieces that it lies in.
struct Shifted {
  template <int N>
  static void load(const void* address, unsigned* words) {
    // Whole vectors would take fewer loads, but twice the selections.
    constexpr int kPiece = N > 2 ? 2 : 1;
    const unsigned skipped = unsigned(uint64(address)) % (4 * kPiece);
    const char* aligned = static_cast<const char*>(address) - skipped;
    unsigned all[N + kPiece];
#pragma unroll
    for (int i = 0; i < N; i += kPiece) load_words_past_ends<kPiece>(aligned + 4 * i, all + i);
    load_words_past_ends<kPiece>(skipped ? aligned + 4 * N : aligned, all + N);
#pragma unroll
    for (int i = 0; i <= N; ++i) all[i] = skipped & 4 ? all[i + kPiece - 1] : all[i];
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = funnel_shift(all[i], all[i + 1], 8 * skipped);
  }
};

//: ReadOnce
struct ReadOnce {
  template <int N>
  static void load(const void* address, unsigned* words) {
    static_assert(N == 4);
    load_vector_once(address, words);
  }
};

//: load_vector
struct Aligned {
  template <int N>
  static void load(const void* address, unsigned* words) {
    load_words<N>(address, words);
  }
};

template <int Width, class Access = Aligned, class T, class Registers>
inline void load_vector(const T* address, Registers& registers, int first) {
  constexpr int kWords = Width * sizeof(T) / 4;
  if constexpr (sizeof(T) < 4) {
    Access::template load<kWords>(address, &registers.words[first * int(sizeof(T)) / 4]);
  } else {
    unsigned words[kWords];
    Access::template load<kWords>(address, words);
    memcpy(&registers[first], words, sizeof words);
  }
}

//: store_vector
template <int Width, class T, int N>
inline void store_vector(T* address, const Packed<T, N>& registers, int first) {
  store_words<Width * sizeof(T) / 4>(address, &registers.words[first * int(sizeof(T)) / 4]);
}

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
