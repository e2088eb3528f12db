//: Team
// The threads of a block that share a reduction: Size of them, Stride apart.
template <int Stride, int Size, int BlockThreads>
struct Team {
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
template <class Team, class T, int N, class Combine>
inline void warp_reduce(T (&totals)[N], Combine combine) {
#pragma unroll
  for (T& total : totals) total = butterfly<Team::kStride, Team::kInWarp>(total, combine);
}

//: block_publish
template <class Team, class T, int N>
inline void block_publish(const T (&totals)[N], T* partials) {
  if (Team::member() % Team::kInWarp != 0) return;
  const int warp = Team::member() / Team::kInWarp;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[(i * Team::kWarps + warp) * Team::kCount + Team::number()] = totals[i];
}

//: block_collect
// Combines what Count members have each collected. The other members in the warp hold copies of those.
template <class Team, int Count, class T, class Combine>
inline T among_sharers(T own, Combine combine) {
  return butterfly<Team::kStride, Count>(own, combine);
}

// The members in each warp share out the partials.
template <class Team, class T, int N, class Combine>
inline void block_collect(T (&totals)[N], const T* partials, Combine combine) {
  constexpr int kSharers = Team::kWarps <= 4 ? 1 : Team::kWarps < Team::kInWarp ? Team::kWarps : Team::kInWarp;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* own = &partials[(i * Team::kWarps + Team::member() % kSharers) * Team::kCount + Team::number()];
    T total = own[0];
#pragma unroll
    for (int warp = kSharers; warp < Team::kWarps; warp += kSharers) total = combine(total, own[warp * Team::kCount]);
    totals[i] = among_sharers<Team, kSharers>(total, combine);
  }
}

//: Mailbox
// This buffer in distributed shared memory has two mbarriers, then a half for each, which iterations use in turn. A
// peer cannot get two iterations ahead, since it needs this block's results to finish the one between.
template <class Team, int Parts, class T, int N>
struct Mailbox {
  static constexpr int kWords = (sizeof(T) + 3) / 4;
  static constexpr int kHalf = N * Parts * Team::kCount * kWords;

  int* start;
  int round;

  void* counter() const { return start + 2 * (round & 1); }
  int* slot(int i, int part) const {
    return start + 4 + (round & 1) * kHalf + ((i * Parts + part) * Team::kCount + Team::number()) * kWords;
  }
};

//: cluster_publish
// Each block pushes its accumulators to every peer, so that nothing remote is read and blocks may exit freely.
template <class Team, int Parts, class T, int N>
inline void cluster_publish(const T (&totals)[N], int* start, int round) {
  const Mailbox<Team, Parts, T, N> box{start, round};
  if (threadIdx.x == 0) expect_bytes(box.counter(), 4 * box.kHalf);
  for (int peer = Team::member(); peer < Parts; peer += Team::kSize) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      unsigned words[decltype(box)::kWords] = {};
      memcpy(words, &totals[i], sizeof(T));
#pragma unroll
      for (int w = 0; w < box.kWords; ++w) send_word(words[w], box.slot(i, blockIdx.y) + w, box.counter(), peer);
    }
  }
}

//: cluster_collect
template <class Team, int Parts, class T, int N, class Combine>
inline void cluster_collect(T (&totals)[N], int* start, int round, Combine combine) {
  const Mailbox<Team, Parts, T, N> box{start, round};
  wait_for_bytes(box.counter(), round >> 1 & 1);
  // The members in each warp share out the blocks, if they divide evenly.
  constexpr int kSharers = (Parts & Parts - 1) != 0 || Parts > Team::kInWarp || Parts < 4 ? 1 : Parts;
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int part = 0; part < Parts; part += kSharers) {
      unsigned words[decltype(box)::kWords];
#pragma unroll
      for (int w = 0; w < box.kWords; ++w) words[w] = box.slot(i, part + Team::member() % kSharers)[w];
      T theirs;
      memcpy(&theirs, words, sizeof theirs);
      totals[i] = part == 0 ? theirs : combine(totals[i], theirs);
    }
    totals[i] = butterfly<Team::kStride, kSharers>(totals[i], combine);
  }
}

//: open_mailbox
inline void open_mailbox(int* start) {
  if (threadIdx.x < 2) open_counter(start + 2 * threadIdx.x);
}

//: grid_slot
// The slots are ordered so that neighbouring threads collect neighbouring partial results.
template <class Team, int N>
inline unsigned grid_slot(unsigned part, unsigned parts, int i) {
  const unsigned total = (blockIdx.x * N + i) * Team::kCount;
  return Team::kStride == 1 ? (total + Team::number()) * parts + part
                            : total * parts + part * Team::kCount + Team::number();
}

//: grid_publish
template <class Team, class T, int N>
inline void grid_publish(const T (&totals)[N], T* partials, unsigned parts) {
  if (Team::member() != 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) partials[grid_slot<Team, N>(blockIdx.y, parts, i)] = totals[i];
}

//: grid_collect
// Adds this member's share of the blocks' partial results, which an earlier launch has left, to its own.
template <class Team, class T, int N, class Combine>
inline void grid_collect(T (&totals)[N], const T* partials, unsigned parts, Combine combine) {
  // It makes several loads at a time, since each has the latency of L2.
  constexpr int kBatch = N == 1 && Team::kSize <= 32 ? 6 : 1;
#pragma unroll 1
  for (unsigned first = Team::member(); first < parts; first += kBatch * Team::kSize) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      T theirs[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const unsigned part = first + k * Team::kSize;
        theirs[k] = partials[grid_slot<Team, N>(part < parts ? part : first, parts, i)];
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (first + k * Team::kSize < parts) totals[i] = combine(totals[i], theirs[k]);
      }
    }
  }
}
