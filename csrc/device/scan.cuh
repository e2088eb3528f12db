//: scan_publish
// A thread holds, for each unrolled iteration, Width neighbouring columns of each of Rows rows. This scans each
// iteration's columns within a warp, and publishes the warp's total.
template <class Group, int Rows, int Width, class T, int N, class Combine>
inline void scan_publish(T (&values)[N], T* partials, Combine combine) {
#pragma unroll
  for (int run = 0; run < N / Width; ++run) {
    T* own = &values[run * Width];
#pragma unroll
    for (int element = 1; element < Width; ++element) own[element] = combine(own[element - 1], own[element]);
    T total = own[Width - 1];
    T before = total;
    bool has_before = false;
#pragma unroll
    for (int distance = 1; distance < Group::kInWarp; distance *= 2) {
      const T other = shuffle(total, distance * Group::kStride);
      if (Group::member() & distance) {
        before = has_before ? combine(other, before) : other;
        has_before = true;
      }
      total = combine(total, other);
    }
#pragma unroll
    for (int element = 0; element < Width; ++element) {
      if (has_before) own[element] = combine(before, own[element]);
    }
    if (Group::member() % Group::kInWarp == 0) {
      partials[(run * Group::kWarps + Group::member() / Group::kInWarp) * Group::kCount + Group::number()] = total;
    }
  }
}

//: scan_collect
// Adds what came before: earlier tiles in `carried`, then earlier iterations and warps.
template <class Group, int Rows, int Width, class T, int N, class Combine>
inline void scan_collect(T (&values)[N], const T* partials, Combine combine, T (&carried)[Rows]) {
#pragma unroll
  for (int run = 0; run < N / Width; ++run) {
    T& running = carried[run % Rows];
    T before = running;
#pragma unroll
    for (int warp = 0; warp < Group::kWarps; ++warp) {
      if (warp == Group::member() / Group::kInWarp) before = running;
      running = combine(running, partials[(run * Group::kWarps + warp) * Group::kCount + Group::number()]);
    }
#pragma unroll
    for (int element = 0; element < Width; ++element)
      values[run * Width + element] = combine(before, values[run * Width + element]);
  }
}
