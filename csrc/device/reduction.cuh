//: ReductionGroup
// The threads of a block that share a reduction: Size of them, Stride apart.
template <int Stride, int Size, int BlockThreads>
struct ReductionGroup {
  static constexpr int kStride = Stride;
  static constexpr int kSize = Size;
  static constexpr int kCount = BlockThreads / Size;
  static constexpr int kInWarp = Stride >= 32 ? 1 : Stride * Size < 32 ? Size : 32 / Stride;
  static constexpr int kWarps = Size / kInWarp;

  static int number() { return threadIdx.x / (Stride * Size) * Stride + threadIdx.x % Stride; }
  static int member() { return threadIdx.x / Stride % Size; }
};

//: shuffle
template <class T>
inline T shuffle(T value, int lane_mask) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) word = shuffle_word(word, lane_mask);
  memcpy(&value, words, sizeof value);
  return value;
}

//: butterfly
// Combines Count lanes, Stride apart. Every combiner is commutative, so all of them get the same bits.
template <int Stride, int Count, class T, class Combine>
inline T butterfly(T own, Combine combine) {
#pragma unroll
  for (int distance = Stride * Count / 2; distance >= Stride; distance /= 2) own = combine(own, shuffle(own, distance));
  return own;
}

//: warp_reduce
template <class Group, class T, int N, class Combine>
inline void warp_reduce(T (&accumulators)[N], Combine combine) {
#pragma unroll
  for (T& own : accumulators) own = butterfly<Group::kStride, Group::kInWarp>(own, combine);
}

//: block_publish
template <class Group, class T, int N>
inline void block_publish(const T (&accumulators)[N], T* partials) {
  if (Group::member() % Group::kInWarp != 0) return;
  const int warp = Group::member() / Group::kInWarp;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[(i * Group::kWarps + warp) * Group::kCount + Group::number()] = accumulators[i];
}

//: block_collect
// Combines what Count members have each collected. The other members in the warp hold copies of those.
template <class Group, int Count, class T, class Combine>
inline T among_sharers(T own, Combine combine) {
  return butterfly<Group::kStride, Count>(own, combine);
}

// The members in each warp share out the partials.
template <class Group, class T, int N, class Combine>
inline void block_collect(T (&accumulators)[N], const T* partials, Combine combine) {
  constexpr int kSharers = Group::kWarps <= 4 ? 1 : Group::kWarps < Group::kInWarp ? Group::kWarps : Group::kInWarp;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* own = &partials[(i * Group::kWarps + Group::member() % kSharers) * Group::kCount + Group::number()];
    T combined = own[0];
#pragma unroll
    for (int warp = kSharers; warp < Group::kWarps; warp += kSharers)
      combined = combine(combined, own[warp * Group::kCount]);
    accumulators[i] = among_sharers<Group, kSharers>(combined, combine);
  }
}

//: general_publish general_collect
// A general kernel's groups are `size` neighbouring threads, a power of two that it takes as an argument. They combine
// in the very order of the functions above, so the bits are those of a kernel that was compiled for that size.
template <int Most, class T, class Combine>
inline T general_butterfly(T own, int count, Combine combine) {
#pragma unroll
  for (int distance = Most / 2; distance >= 1; distance /= 2) {
    if (distance < count) own = combine(own, shuffle(own, distance));
  }
  return own;
}

template <int MostWarps, class T, int N, class Combine>
inline void general_publish(T (&accumulators)[N], T* partials, int size, Combine combine) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    accumulators[i] = general_butterfly<32>(accumulators[i], size, combine);
    if (threadIdx.x % 32 == 0) partials[i * MostWarps + threadIdx.x / 32] = accumulators[i];
  }
}

template <int MostWarps, class T, int N, class Combine>
inline void general_collect(T (&accumulators)[N], const T* partials, int size, Combine combine) {
  if (size <= 32) return;
  const int warps = size / 32;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* own = &partials[i * MostWarps + (threadIdx.x & -size) / 32];
    if (warps > 4) {
      accumulators[i] = general_butterfly<MostWarps>(own[threadIdx.x & (warps - 1)], warps, combine);
    } else {
      accumulators[i] = combine(own[0], own[1]);
      if (warps == 4) accumulators[i] = combine(combine(accumulators[i], own[2]), own[3]);
    }
  }
}

//: DsmemBuffer
// This buffer in distributed shared memory has two mbarriers, then a half for each, which iterations use in turn. A
// peer cannot get two iterations ahead, since it needs this block's results to finish the one between.
template <class Group, int Blocks, class T, int N>
struct DsmemBuffer {
  static constexpr int kWords = (sizeof(T) + 3) / 4;
  static constexpr int kHalf = N * Blocks * Group::kCount * kWords;

  int* start;
  int iteration;

  void* mbarrier() const { return start + 2 * (iteration & 1); }
  int* slot(int i, int block) const {
    return start + 4 + (iteration & 1) * kHalf + ((i * Blocks + block) * Group::kCount + Group::number()) * kWords;
  }
};

//: cluster_publish
// Each block pushes its accumulators to every peer, so that nothing remote is read and blocks may exit freely.
template <class Group, int Blocks, class T, int N>
inline void cluster_publish(const T (&accumulators)[N], int* start, int iteration) {
  const DsmemBuffer<Group, Blocks, T, N> buffer{start, iteration};
  if (threadIdx.x == 0) expect_bytes(buffer.mbarrier(), 4 * buffer.kHalf);
  for (int peer = Group::member(); peer < Blocks; peer += Group::kSize) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      unsigned words[decltype(buffer)::kWords] = {};
      memcpy(words, &accumulators[i], sizeof(T));
#pragma unroll
      for (int w = 0; w < buffer.kWords; ++w)
        send_word(words[w], buffer.slot(i, blockIdx.y) + w, buffer.mbarrier(), peer);
    }
  }
}

//: cluster_collect
template <class Group, int Blocks, class T, int N, class Combine>
inline void cluster_collect(T (&accumulators)[N], int* start, int iteration, Combine combine) {
  const DsmemBuffer<Group, Blocks, T, N> buffer{start, iteration};
  wait_for_phase(buffer.mbarrier(), iteration >> 1 & 1);
  // The members in each warp share out the blocks, if they divide evenly.
  constexpr int kSharers = (Blocks & Blocks - 1) != 0 || Blocks > Group::kInWarp || Blocks < 4 ? 1 : Blocks;
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int block = 0; block < Blocks; block += kSharers) {
      unsigned words[decltype(buffer)::kWords];
#pragma unroll
      for (int w = 0; w < buffer.kWords; ++w) words[w] = buffer.slot(i, block + Group::member() % kSharers)[w];
      T theirs;
      memcpy(&theirs, words, sizeof theirs);
      accumulators[i] = block == 0 ? theirs : combine(accumulators[i], theirs);
    }
    accumulators[i] = butterfly<Group::kStride, kSharers>(accumulators[i], combine);
  }
}

//: init_mbarriers
inline void init_mbarriers(int* start) {
  if (threadIdx.x < 2) init_mbarrier(start + 2 * threadIdx.x);
}

//: grid_slot
// The slots are ordered so that neighbouring threads collect neighbouring partial results.
template <class Group, int N>
inline unsigned grid_slot(unsigned row_block, unsigned block, unsigned blocks, int i) {
  const unsigned first = (row_block * N + i) * Group::kCount;
  return Group::kStride == 1 ? (first + Group::number()) * blocks + block
                             : first * blocks + block * Group::kCount + Group::number();
}

//: grid_publish
template <class Group, class T, int N>
inline void grid_publish(const T (&accumulators)[N], T* partials, unsigned row_block, unsigned block, unsigned blocks) {
  if (Group::member() != 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[grid_slot<Group, N>(row_block, block, blocks, i)] = accumulators[i];
}

//: grid_collect
// Adds this member's share of the blocks' partial results, which an earlier launch has left, to its own.
template <class Group, class T, int N, class Combine>
inline void grid_collect(T (&accumulators)[N], const T* partials, unsigned row_block, unsigned blocks,
                         Combine combine) {
  // It makes several loads at a time, since each has the latency of L2.
  constexpr int kBatch = N == 1 && Group::kSize <= 32 ? 6 : 1;
#pragma unroll 1
  for (unsigned first = Group::member(); first < blocks; first += kBatch * Group::kSize) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      T theirs[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const unsigned block = first + k * Group::kSize;
        theirs[k] = partials[grid_slot<Group, N>(row_block, block < blocks ? block : first, blocks, i)];
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (first + k * Group::kSize < blocks) accumulators[i] = combine(accumulators[i], theirs[k]);
      }
    }
  }
}
