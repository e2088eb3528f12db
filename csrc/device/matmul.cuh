//: piped_memory
template <class T>
inline T* piped_memory(int byte_offset) {
  return reinterpret_cast<T*>(piped_base() + byte_offset);
}

//: tile_down tile_across
// Tiles are numbered down and then across one band of rows after another, so that those which run together share
// their operands in L2. The last band may be shorter. These calls are hoisted out of the test that a tile exists, so
// they must not divide by zero for one that does not.
inline int band_height(int tile, int down, int across, int band) {
  const int left = down - tile / (band * across) * band;
  return 0 < left && left < band ? left : band;
}

inline int tile_down(int tile, int down, int across, int band) {
  return tile / (band * across) * band + tile % (band * across) % band_height(tile, down, across, band);
}

inline int tile_across(int tile, int down, int across, int band) {
  return tile % (band * across) / band_height(tile, down, across, band);
}

//: at_most
template <class Index>
inline Index at_most(Index index, Index limit) {
  return index < limit ? index : limit;
}

//: multiply_stage
// A stage holds 64 of the depth, in blocks of 64 x 64 elements with the 128-byte swizzle. A transposed operand has the
// depth as the outer axis of each block.
template <bool IsTransposed>
struct StageDescriptor {
  static constexpr int kBlock = 8192 >> 4;
  static constexpr int kDepthOf16 = (IsTransposed ? 2048 : 32) >> 4;

  static uint64 of(const void* first) {
    constexpr uint64 kLeadingOffset = IsTransposed ? kBlock : 1;
    constexpr uint64 kStrideOffset = 1024 >> 4;
    return 1ULL << 62 | kStrideOffset << 32 | kLeadingOffset << 16 | (shared_address(first) & 0x3ffff) >> 4;
  }
};

// Issues a stage's products for Bands of 64 rows, in instructions of Width columns.
template <int Bands, int Columns, int Width, bool TransposesA, bool TransposesB, class Queue, class T>
inline void multiply_stage(Queue* queue, float* sums, const T* a, const T* b) {
  using A = StageDescriptor<TransposesA>;
  using B = StageDescriptor<TransposesB>;
  const uint64 first_a = A::of(a);
  const uint64 first_b = B::of(b);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int band = 0; band < Bands; ++band) {
#pragma unroll
      for (int column = 0; column < Columns; column += Width) {
        queue->template multiply<is_same<T, BFloat16>, Width, TransposesA, TransposesB>(
            sums + (band * Columns + column) / 2, first_a + band * A::kBlock + k * A::kDepthOf16,
            first_b + column / 64 * B::kBlock + k * B::kDepthOf16);
      }
    }
  }
}

//: pin_registers
// A loop over pointers would be unrolled too late to keep the values out of local memory.
template <int N>
inline void pin_registers(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin_register(values[i]);
}

//: add_bias
// Lane l has the bias of columns 2 l and 2 l + 1 of every 64. Its sums are of two neighbouring columns in every 8.
template <int Bands, int Columns, class T>
inline void add_bias(float* sums, const T* bias) {
#pragma unroll
  for (int eighth = 0; eighth < Columns / 8; ++eighth) {
    const unsigned own = pair_of(bias[eighth / 8 * 2], bias[eighth / 8 * 2 + 1]);
    const unsigned pair = shuffle_word(own, (threadIdx.x & 28) ^ eighth % 8 * 4);
#pragma unroll
    for (int i = 0; i < 4 * Bands; ++i) {
      const T element{static_cast<unsigned short>(pair >> i % 2 * 16)};
      sums[i / 4 * Columns / 2 + eighth * 4 + i % 4] += convert<float>(element);
    }
  }
}

//: stage_sums
// A warpgroup rounds its sums into a tile of Rows rows, at the row that `first` points to. The tile lies in strips of
// 64 columns, in which the vectors of row r are swizzled by r % 8.
template <int Bands, int Columns, int Rows, class T>
inline void stage_sums(const float* sums, T* first) {
  const int lane = threadIdx.x % 32;
  T* const row = first + (threadIdx.x / 32 % 4 * 16 + lane % 16) * 64;
#pragma unroll
  for (int band = 0; band < Bands; ++band) {
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) {
      const float* own = sums + band * Columns / 2 + 8 * i;
      store_matrices(
          row + (i / 4 * Rows + band * 64) * 64 + ((i % 4 * 2 + lane / 16) ^ lane % 8) * 8,
          {T::pack(own[0], own[1]), T::pack(own[2], own[3]), T::pack(own[4], own[5]), T::pack(own[6], own[7])});
    }
  }
}
