//: Regrouping
// A reduction group whose members each hold N accumulators becomes N smaller groups of neighbouring threads, which hold
// one. Each accumulator is then combined by a few threads, instead of by all of them over again.
template <class Team, int N>
struct Regrouping {
  static constexpr int kFold = N < Team::kInWarp ? N : Team::kInWarp;
  static constexpr int kLeft = N / kFold;
  static constexpr int kSize = Team::kSize / N;
  // The extra one spreads the groups over the banks.
  static constexpr int kPitch = Team::kSize / kFold + 1;
};

//: regroup_publish
// Within a warp, partners first swap halves of their accumulators, so that fewer go through shared memory.
template <class Team, class T, int N, class Combine>
inline void regroup_publish(T (&totals)[N], T* partials, Combine combine) {
  using New = Regrouping<Team, N>;
  int first = 0;
#pragma unroll
  for (int distance = 1; distance < New::kFold; distance *= 2) {
    const int half = N / 2 / distance;
    const bool keeps_upper = (Team::member() & distance) != 0;
    first += keeps_upper ? half : 0;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (i >= half) continue;
      const T lower = totals[i];
      const T upper = totals[i + half];
      totals[i] = combine(keeps_upper ? upper : lower, shuffle(keeps_upper ? lower : upper, distance * Team::kStride));
    }
  }
#pragma unroll
  for (int i = 0; i < New::kLeft; ++i)
    partials[((first + i) * Team::kCount + Team::number()) * New::kPitch + Team::member() / New::kFold] = totals[i];
}

//: regroup_collect
template <class Team, int N, class T, class Combine>
inline void regroup_collect(T (&total)[1], const T* partials, Combine combine) {
  using New = Regrouping<Team, N>;
  const T* own = &partials[threadIdx.x / New::kSize * New::kPitch + threadIdx.x % New::kSize];
  total[0] = own[0];
#pragma unroll
  for (int i = 1; i < New::kLeft; ++i) total[0] = combine(total[0], own[i * New::kSize]);
}

//: ungroup_publish
template <class Team, int N, class T>
inline void ungroup_publish(const T (&total)[1], T* results) {
  constexpr int kSize = Regrouping<Team, N>::kSize;
  if (threadIdx.x % kSize == 0) results[threadIdx.x / kSize] = total[0];
}

//: ungroup_collect
template <class Team, class T, int N>
inline void ungroup_collect(T (&totals)[N], const T* results) {
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] = results[i * Team::kCount + Team::number()];
}
