//: Regrouping
// A reduction group whose members each hold N accumulators becomes N smaller groups of neighbouring threads, which hold
// one. Each accumulator is then combined by a few threads, instead of by all of them over again.
template <class Group, int N>
struct Regrouping {
  static constexpr int kFold = N < Group::kInWarp ? N : Group::kInWarp;
  static constexpr int kLeft = N / kFold;
  static constexpr int kSize = Group::kSize / N;
  // The extra one spreads the groups over the banks.
  static constexpr int kPitch = Group::kSize / kFold + 1;
};

//: regroup_publish
// Within a warp, partners first swap halves of their accumulators, so that fewer go through shared memory.
template <class Group, class T, int N, class Combine>
inline void regroup_publish(T (&accumulators)[N], T* partials, Combine combine) {
  using New = Regrouping<Group, N>;
  int first = 0;
#pragma unroll
  for (int distance = 1; distance < New::kFold; distance *= 2) {
    const int half = N / 2 / distance;
    const bool keeps_upper = (Group::member() & distance) != 0;
    first += keeps_upper ? half : 0;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (i >= half) continue;
      const T lower = accumulators[i];
      const T upper = accumulators[i + half];
      accumulators[i] =
          combine(keeps_upper ? upper : lower, shuffle(keeps_upper ? lower : upper, distance * Group::kStride));
    }
  }
#pragma unroll
  for (int i = 0; i < New::kLeft; ++i)
    partials[((first + i) * Group::kCount + Group::number()) * New::kPitch + Group::member() / New::kFold] =
        accumulators[i];
}

//: regroup_collect
template <class Group, int N, class T, class Combine>
inline void regroup_collect(T (&single)[1], const T* partials, Combine combine) {
  using New = Regrouping<Group, N>;
  const T* own = &partials[threadIdx.x / New::kSize * New::kPitch + threadIdx.x % New::kSize];
  single[0] = own[0];
#pragma unroll
  for (int i = 1; i < New::kLeft; ++i) single[0] = combine(single[0], own[i * New::kSize]);
}

//: ungroup_publish
template <class Group, int N, class T>
inline void ungroup_publish(const T (&single)[1], T* results) {
  constexpr int kSize = Regrouping<Group, N>::kSize;
  if (threadIdx.x % kSize == 0) results[threadIdx.x / kSize] = single[0];
}

//: ungroup_collect
template <class Group, class T, int N>
inline void ungroup_collect(T (&accumulators)[N], const T* results) {
#pragma unroll
  for (int i = 0; i < N; ++i) accumulators[i] = results[i * Group::kCount + Group::number()];
}
