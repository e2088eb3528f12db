//: scan_publish
// A thread holds, for each unrolled iteration, Width neighbouring columns of each of Rows rows. This scans each
// iteration's columns within a warp, and publishes the warp's total.
template <class Team, int Rows, int Lanes, class T, int N, class Combine>
inline void scan_publish(T (&values)[N], T* partials, Combine combine) {
#pragma unroll
  for (int run = 0; run < N / Lanes; ++run) {
    T* own = &values[run * Lanes];
#pragma unroll
    for (int lane = 1; lane < Lanes; ++lane) own[lane] = combine(own[lane - 1], own[lane]);
    T total = own[Lanes - 1];
    T before = total;
    bool has_before = false;
#pragma unroll
    for (int distance = 1; distance < Team::kInWarp; distance *= 2) {
      const T other = shuffle(total, distance * Team::kStride);
      if (Team::member() & distance) {
        before = has_before ? combine(other, before) : other;
        has_before = true;
      }
      total = combine(total, other);
    }
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      if (has_before) own[lane] = combine(before, own[lane]);
    }
    if (Team::member() % Team::kInWarp == 0) {
      partials[(run * Team::kWarps + Team::member() / Team::kInWarp) * Team::kCount + Team::number()] = total;
    }
  }
}

//: scan_collect
// Adds what came before: earlier tiles in `carried`, then earlier iterations and warps.
template <class Team, int Rows, int Lanes, class T, int N, class Combine>
inline void scan_collect(T (&values)[N], const T* partials, Combine combine, T (&carried)[Rows]) {
#pragma unroll
  for (int run = 0; run < N / Lanes; ++run) {
    T& running = carried[run % Rows];
    T before = running;
#pragma unroll
    for (int warp = 0; warp < Team::kWarps; ++warp) {
      if (warp == Team::member() / Team::kInWarp) before = running;
      running = combine(running, partials[(run * Team::kWarps + warp) * Team::kCount + Team::number()]);
    }
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) values[run * Lanes + lane] = combine(before, values[run * Lanes + lane]);
  }
}
