//: Attended
// One element of attention over some of the keys: their largest score, the sum of exp(score - peak), and the sum of
// the values that those weigh.
template <bool UsesHardwareExp>
struct Attended {
  float peak;
  float sum;
  float value;

  static Attended empty() { return {-infinity, 0, 0}; }

  // What turns sums about one peak into sums about a higher one.
  static float rescaling(float from, float to) {
    const float gap = from - finite_peak(to);
    return UsesHardwareExp ? hardware_exp(gap) : exp(gap);
  }

  template <int Count>
  static Attended merged(const Attended (&parts)[Count]) {
    if (Count == 1) return parts[0];
    Attended all = empty();
#pragma unroll
    for (const Attended& part : parts) all.peak = maximum(all.peak, part.peak);
#pragma unroll
    for (const Attended& part : parts) {
      const float scale = rescaling(part.peak, all.peak);
      all.sum = fma(part.sum, scale, all.sum);
      all.value = fma(part.value, scale, all.value);
    }
    return all;
  }
};

//: AttentionTile
// Lanes neighbouring threads share a key, and each has Steps vectors of Width columns for each query. Result
// `n * Holders + thread` of a block is a query and a column, with the column innermost.
template <class Record, int Queries, int Lanes, int Steps, int Width, int Warps, int Holders>
struct AttentionTile {
  static constexpr int kSlots = 32 / Lanes;
  static constexpr int kOwn = Steps * Width;
  static constexpr int kResults = Queries * kOwn * Lanes;
  static constexpr int kHeld = (kResults + Holders - 1) / Holders;
  // A warp leaves its weighted sums in shared memory, and then a peak and a sum for each query.
  static constexpr int kSums = (kResults + 31) / 32 * 32;
  static constexpr int kPitch = kSums + 2 * Queries;

  // Each step adds up two slots and leaves each with half of the sums, which takes far fewer shuffles than a butterfly.
  template <int Distance, int N>
  static void fold_slots(const float (&sums)[N], float* to) {
    if constexpr (Distance == 32) {
#pragma unroll
      for (int i = 0; i < N; ++i) to[i * 32 + threadIdx.x % 32] = sums[i];
    } else {
      const bool is_upper = (threadIdx.x & Distance) != 0;
      float halves[N / 2];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float even = sums[2 * i];
        const float odd = sums[2 * i + 1];
        halves[i] = (is_upper ? odd : even) + shuffle(is_upper ? even : odd, Distance);
      }
      fold_slots<2 * Distance>(halves, to);
    }
  }

  static void publish_warp(const float* peaks, const float* sums, const float* values, float* shared) {
    float* const own = shared + threadIdx.x / 32 * kPitch;
    float scaled[kSums / Lanes] = {};
#pragma unroll
    for (int query = 0; query < Queries; ++query) {
      const float peak = butterfly<Lanes, kSlots>(peaks[query], [](float a, float b) { return maximum(a, b); });
      const float scale = Record::rescaling(peaks[query], peak);
      const float sum = butterfly<Lanes, kSlots>(sums[query] * scale, [](float a, float b) { return a + b; });
      if (threadIdx.x % 32 == 0) {
        own[kSums + 2 * query] = peak;
        own[kSums + 2 * query + 1] = sum;
      }
#pragma unroll
      for (int i = query * kOwn; i < (query + 1) * kOwn; ++i) scaled[i] = values[i] * scale;
    }
    fold_slots<Lanes>(scaled, own);
  }

  // This is for the totals of `add_weighted_values`, where Lanes and Width are 8.
  static void publish_fragments(const float* peak, const float* sum, const float* values, float* shared) {
    float* const own = shared + threadIdx.x / 32 * kPitch;
    const int quad = threadIdx.x % 32 / 4;
    const float total = butterfly<1, 4>(*sum, [](float a, float b) { return a + b; });
    if (threadIdx.x % 4 == 0 && quad < Queries) {
      own[kSums + 2 * quad] = *peak;
      own[kSums + 2 * quad + 1] = total;
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      const int query = threadIdx.x % 4 * 2 + i % 2;
      if (query < Queries) own[(query * kOwn + i / 2) * Lanes + quad] = values[i];
    }
  }

  static void collect_warps(Record* results, const float* shared) {
#pragma unroll
    for (int n = 0; n < kHeld; ++n) {
      const unsigned result = n * Holders + threadIdx.x;
      if (result >= kResults) return;
      const unsigned query = result / (kOwn * Lanes);
      const unsigned place = (result / (Width * Lanes) * Width + result % Width) * Lanes + result / Width % Lanes;
      Record parts[Warps];
#pragma unroll
      for (int warp = 0; warp < Warps; ++warp) {
        const float* theirs = shared + warp * kPitch;
        parts[warp] = {theirs[kSums + 2 * query], theirs[kSums + 2 * query + 1], theirs[place]};
      }
      results[n] = Record::merged(parts);
    }
  }
};

//: multiply_keys
// Quad g of a warp holds query g, and key g of each 8. Its lane t holds the 8 elements from 8 t on of each 32, since a
// sum does not care in what order they come. That lane gets query g's dot products with keys 2 t and 2 t + 1 of each 8.
template <class T, int Depth, int N, int Keys>
inline void multiply_keys(float (&dots)[Keys], const Packed<T, Depth>& query, const Packed<T, N>& keys) {
#pragma unroll
  for (int eight = 0; eight < Keys / 2; ++eight) {
    float upper[4] = {};
    float lower[4] = {};
#pragma unroll
    for (int word = 0; word < Depth / 2; word += 4) {
      // The matrix has 16 rows, and zeros in the lower 8 would take registers. So each half has half of every vector,
      // and each product keeps only the rows that match its half of the key's.
      const unsigned halves[] = {query.words[word], query.words[word + 2], query.words[word + 1],
                                 query.words[word + 3]};
      const unsigned* key = &keys.words[eight * Depth / 2 + word];
      mma_16x8x16<is_same<T, BFloat16>>(upper, halves, {key[0], key[1]});
      mma_16x8x16<is_same<T, BFloat16>>(lower, halves, {key[2], key[3]});
    }
    dots[2 * eight] = upper[0] + lower[2];
    dots[2 * eight + 1] = upper[1] + lower[3];
  }
}

//: split_pair
// Makes two pairs of 16-bit floats whose sums have nearly twice their bits. The high part is a little too small, so
// that both parts of a positive number are positive, and an infinite value that they weigh stays infinite.
template <class T>
inline void split_pair(float a, float b, unsigned& high, unsigned& low) {
  constexpr float kNearlyOne = 1 - 1.0f / (1 << PairOf<T>::kFractionBits);
  const auto widened = [](unsigned bits) { return T{static_cast<unsigned short>(bits)}.template to<float>(); };
  high = T::pack(a * kNearlyOne, b * kNearlyOne);
  low = T::pack(a - widened(high), b - widened(high >> 16));
}

//: add_weighted_values
// A lane holds weights where `multiply_keys` left it dot products, and the 8 columns from 8 g on of each 64 of those
// keys' values. Its totals are for the same columns, of queries 2 t and 2 t + 1 in turn. They are first multiplied by
// the `scale` of their query's quad. Memory sets the pace, so there is time for a second product, with what rounding
// the weights to 16 bits would lose.
template <class T, int N, int Keys, int Totals>
inline void add_weighted_values(float (&totals)[Totals], float scale, const float (&weights)[Keys],
                                const Packed<T, N>& values) {
  constexpr int kWords = Totals / 4;
  const int to_quad = threadIdx.x % 32 ^ threadIdx.x % 4 * 8;
  const float scales[] = {shuffle(scale, to_quad), shuffle(scale, to_quad ^ 4)};
#pragma unroll
  for (int i = 0; i < Totals; ++i) totals[i] *= scales[i % 2];
  const auto lows = [](unsigned a, unsigned b) { return (a & 0xffff) | b << 16; };
  const auto highs = [](unsigned a, unsigned b) { return a >> 16 | (b & 0xffff0000); };
#pragma unroll
  for (int key = 0; key < Keys; key += 4) {
    unsigned high[2], low[2];
    split_pair<T>(weights[key], weights[key + 1], high[0], low[0]);
    split_pair<T>(weights[key + 2], weights[key + 3], high[1], low[1]);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const unsigned* v = &values.words[key * kWords + word];
      const unsigned transposed[] = {lows(v[0], v[kWords]), highs(v[0], v[kWords]), lows(v[2 * kWords], v[3 * kWords]),
                                     highs(v[2 * kWords], v[3 * kWords])};
      mma_16x8x16<is_same<T, BFloat16>>(&totals[4 * word], transposed, low);
      mma_16x8x16<is_same<T, BFloat16>>(&totals[4 * word], transposed, high);
    }
  }
}

//: merge_in_cluster
// Each block finishes an equal share of the holders' results, so a result is sent once. They end up with its first
// threads. The buffer starts with two mbarriers, of which this uses the first.
template <int Holders, int Blocks, class Record, int N>
inline void merge_in_cluster(Record (&results)[N], int* start) {
  constexpr int kShare = Holders / Blocks;
  const auto place = [start](int n, int field, int block) {
    return start + 4 + ((n * 3 + field) * Blocks + block) * kShare + threadIdx.x % kShare;
  };
  if (threadIdx.x >= Holders) return;
  if (threadIdx.x == 0) expect_bytes(start, N * Holders * int(sizeof(Record)));
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const float fields[] = {results[n].peak, results[n].sum, results[n].value};
#pragma unroll
    for (int field = 0; field < 3; ++field)
      send_word(bit_cast<unsigned>(fields[field]), place(n, field, blockIdx.y), start, threadIdx.x / kShare);
  }
  if (threadIdx.x >= kShare) return;
  wait_for_phase(start, 0);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    Record parts[Blocks];
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      parts[block] = {bit_cast<float>(*place(n, 0, block)), bit_cast<float>(*place(n, 1, block)),
                      bit_cast<float>(*place(n, 2, block))};
    }
    results[n] = Record::merged(parts);
  }
}

//: leave_for_next_launch merge_from_last_launch
template <int Holders, int N>
inline uint64 partial_result(unsigned block, unsigned blocks, int n) {
  return ((uint64(blockIdx.x) * blocks + block) * N + n) * Holders + threadIdx.x;
}

//: leave_for_next_launch
template <int Holders, class Record, int N>
inline void leave_for_next_launch(const Record (&results)[N], Record* partials, unsigned blocks) {
  if (threadIdx.x >= Holders) return;
#pragma unroll
  for (int n = 0; n < N; ++n) partials[partial_result<Holders, N>(blockIdx.y, blocks, n)] = results[n];
}

//: merge_from_last_launch
template <int Holders, class Record, int N>
inline void merge_from_last_launch(Record (&results)[N], const Record* partials, unsigned blocks) {
  if (threadIdx.x >= Holders) return;
  // It makes several loads at a time, since each has the latency of L2.
  constexpr int kBatch = N == 1 ? 16 : N <= 4 ? 16 / N : 1;
#pragma unroll 1
  for (unsigned first = 0; first < blocks; first += kBatch) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      Record parts[kBatch + 1] = {results[n]};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        parts[k + 1] = Record::empty();
        if (first + k < blocks) parts[k + 1] = partials[partial_result<Holders, N>(first + k, blocks, n)];
      }
      results[n] = Record::merged(parts);
    }
  }
}
