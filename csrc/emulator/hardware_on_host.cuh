// These are host implementations of device/hardware.cuh, and of what NVRTC has built in. With abi.h it precedes every
// emulated kernel. It includes nothing, because parsing one system header would take longer than the kernel.

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define memcpy __builtin_memcpy

static const EmulatedThread* emulated;
#define threadIdx (emulated->thread)
#define blockIdx (emulated->block)
#define gridDim (emulated->grid)

// ---- maths

#define HOST_UNARY(name)                   \
  extern "C" double name(double) noexcept; \
  inline float name(float x) { return __builtin_##name##f(x); }
#define HOST_BINARY(name)                          \
  extern "C" double name(double, double) noexcept; \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); }

// All of C's functions from reals to a real, so that a new op may call any.
// clang-format off
HOST_UNARY(acos) HOST_UNARY(acosh) HOST_UNARY(asin) HOST_UNARY(asinh) HOST_UNARY(atan) HOST_UNARY(atanh)
HOST_UNARY(cbrt) HOST_UNARY(ceil) HOST_UNARY(cos) HOST_UNARY(cosh) HOST_UNARY(erf) HOST_UNARY(erfc) HOST_UNARY(exp)
HOST_UNARY(exp2) HOST_UNARY(expm1) HOST_UNARY(fabs) HOST_UNARY(floor) HOST_UNARY(lgamma) HOST_UNARY(log)
HOST_UNARY(log10) HOST_UNARY(log1p) HOST_UNARY(log2) HOST_UNARY(logb) HOST_UNARY(nearbyint) HOST_UNARY(rint)
HOST_UNARY(round) HOST_UNARY(sin) HOST_UNARY(sinh) HOST_UNARY(sqrt) HOST_UNARY(tan) HOST_UNARY(tanh) HOST_UNARY(tgamma)
HOST_UNARY(trunc)
HOST_BINARY(atan2) HOST_BINARY(copysign) HOST_BINARY(fdim) HOST_BINARY(fmax) HOST_BINARY(fmin) HOST_BINARY(fmod)
HOST_BINARY(hypot) HOST_BINARY(nextafter) HOST_BINARY(pow) HOST_BINARY(remainder)
extern "C" double fma(double, double, double) noexcept;
// clang-format on

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrt(float x) { return float(rsqrt(double(x))); }

// Newton's method on log(erfc(x)), which is concave and so cannot diverge.
inline double erfcinv(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? __builtin_inf() : y == 2 ? -__builtin_inf() : __builtin_nan("");
  if (y > 1) return -erfcinv(2 - y);
  long double x = __builtin_sqrtl(-__builtin_logl(y));
  for (int i = 0; i < 12; ++i) {
    const long double tail = __builtin_erfcl(x);
    x += __builtin_logl(tail / y) * tail * __builtin_expl(x * x) * 0.886226925452758013649L;
  }
  return double(x);
}

inline double erfinv(double y) {
  if (!(fabs(y) < 0.5)) return copysign(erfcinv(1 - fabs(y)), y);
  double x = y;
  for (int i = 0; i < 8; ++i) x -= (erf(x) - y) * exp(x * x) * 0.886226925452758013649;
  return copysign(x, y);
}

inline float erfcinv(float y) { return float(erfcinv(double(y))); }
inline float erfinv(float y) { return float(erfinv(double(y))); }

inline float host_flushed(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }
inline float hardware_exp2(float x) { return host_flushed(exp2(x)); }
inline float hardware_reciprocal_of_normal(float x) { return host_flushed(1 / host_flushed(x)); }
inline float hardware_div(float a, float b) { return a / b; }
inline float hardware_tanh(float x) { return tanh(x); }
inline unsigned multiply_high(unsigned a, unsigned b) { return unsigned(1ULL * a * b >> 32); }

// ---- 16-bit floats

inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? __builtin_nanf("") : __builtin_inff())
                     : exponent == 0 ? fraction * 0x1p-24f
                                     : __builtin_ldexpf(float(1024 + fraction), exponent - 25);
  return bits >> 15 ? -size : size;
}

inline unsigned host_half(float x) {
  const unsigned sign = __builtin_signbit(x) ? 0x8000 : 0;
  const float size = fabs(x);
  if (!(size < 65520)) return size != size ? 0x7fff : sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : __builtin_ilogbf(size);
  return sign | (((exponent + 14) << 10) + unsigned(rint(__builtin_ldexpf(size, 10 - exponent))));
}

inline unsigned host_bfloat(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned floats_to_halves(float low, float high) { return host_half(high) << 16 | host_half(low); }
inline unsigned floats_to_bfloats(float low, float high) { return host_bfloat(high) << 16 | host_bfloat(low); }

template <bool IsBFloat16>
inline float host_half_of(unsigned pair, int half) {
  const unsigned bits = pair >> 16 * half & 0xffff;
  return IsBFloat16 ? __builtin_bit_cast(float, bits << 16) : half_to_float(bits);
}

// Every use has a result that float holds, so rounding that is rounding once.
template <bool IsBFloat16>
inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int i) {
    return fma(host_half_of<IsBFloat16>(a, i), host_half_of<IsBFloat16>(b, i), host_half_of<IsBFloat16>(c, i));
  };
  return IsBFloat16 ? floats_to_bfloats(half(0), half(1)) : floats_to_halves(half(0), half(1));
}

inline unsigned masked_xor(unsigned word, unsigned mask, unsigned flips) { return (word & mask) ^ flips; }

// Four neighbouring lanes hold a row of A in a[0] and a[2], the row 8 below it in a[1] and a[3], and a column of B.
template <bool IsBFloat16>
__attribute__((noinline)) void mma_16x8x16(float* sums, const unsigned (&a)[4], const unsigned (&b)[2]) {
  const unsigned own[kWordsInLane] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const unsigned* lanes = emulated->share_in_warp(own);
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const unsigned* row = lanes + lane / 4 * 4 * kWordsInLane + i / 2;
    const unsigned* column = lanes + (lane % 4 * 2 + i % 2) * 4 * kWordsInLane + 4;
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) {
      const int holder = k % 8 / 2 * kWordsInLane;
      sum += double(host_half_of<IsBFloat16>(row[holder + k / 8 * 2], k % 2)) *
             host_half_of<IsBFloat16>(column[holder + k / 8], k % 2);
    }
    sums[i] = float(sum);
  }
}

// ---- memory and synchronisation

inline void fail_assertion(const char* message) { emulated->fail(message); }

inline void host_check_aligned(const void* address, unsigned long bytes) {
  if (reinterpret_cast<unsigned long>(address) % bytes != 0) emulated->fail("a vector access is misaligned");
}

template <int N>
inline void load_words(const void* address, unsigned* words) {
  host_check_aligned(address, 4 * N);
  memcpy(words, address, 4 * N);
}

inline void load_vector_once(const void* address, unsigned* words) { load_words<4>(address, words); }

template <int N>
inline void store_words(void* address, const unsigned* words) {
  host_check_aligned(address, 4 * N);
  memcpy(address, words, 4 * N);
}

template <int N>
__attribute__((no_sanitize_address, noinline)) void load_words_past_ends(const void* address, unsigned* words) {
  host_check_aligned(address, 4 * N);
  for (int i = 0; i < N; ++i) words[i] = static_cast<const volatile unsigned*>(address)[i];
}

// Fibers switch only at barriers and shuffles, so these need no lock.
inline void atomic_add(float* at, float x) { *at = host_flushed(host_flushed(*at) + host_flushed(x)); }
inline void atomic_add(double* at, double x) { *at += x; }
inline void atomic_add(int* at, int x) { __builtin_add_overflow(*at, x, at); }
inline void atomic_add(long long* at, long long x) { __builtin_add_overflow(*at, x, at); }
inline void atomic_maximum(int* at, int x) { *at = *at < x ? x : *at; }
inline void atomic_maximum(long long* at, long long x) { *at = *at < x ? x : *at; }

inline unsigned funnel_shift(unsigned low, unsigned high, unsigned bits) {
  return unsigned((1ULL * high << 32 | low) >> bits % 32);
}
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }
inline void wait_for_previous_kernel() {}
inline void admit_next_kernel() {}
inline char* shared_base() { return emulated->shared; }
inline unsigned shuffle_word(unsigned word, int lane_mask) { return emulated->shuffle(word, lane_mask); }
inline unsigned warp_or(unsigned word) {
  for (int distance = 16; distance > 0; distance /= 2) word |= shuffle_word(word, distance);
  return word;
}
inline void block_sync() { emulated->block_sync(); }
inline void cluster_announce_start() { emulated->cluster_arrive(); }
inline void cluster_wait() { emulated->cluster_wait(); }

// Lanes 8 m to 8 m + 7 name the rows of matrix m, and lanes 4 r to 4 r + 3 get its row r, or else its column r.
template <int Count, bool Transposes>
__attribute__((noinline)) void load_matrices(const void* row, unsigned* pairs) {
  const unsigned own[kWordsInLane] = {unsigned(static_cast<const char*>(row) - shared_base())};
  const unsigned lane = threadIdx.x % 32;
  if (lane < 8 * Count && (own[0] % 16 != 0 || own[0] + 16L > emulated->shared_bytes))
    emulated->fail("a row of ldmatrix is misaligned, or outside shared memory");
  const unsigned* lanes = emulated->share_in_warp(own);
  for (int i = 0; i < 2 * Count; ++i) {
    const unsigned along = lane % 4 * 2 + i % 2;
    const unsigned first = lanes[(i / 2 * 8 + (Transposes ? along : lane / 4)) * kWordsInLane];
    memcpy(reinterpret_cast<char*>(pairs) + 2 * i, shared_base() + first + 2 * (Transposes ? lane / 4 : along), 2);
  }
}

// A copy spoils its place at once, and lands only when it is waited for.
class CopyQueue {
 public:
  ~CopyQueue() { __builtin_free(copies_); }

  template <int Bytes>
  void request(void* to, const void* from) {
    host_check_aligned(to, Bytes);
    copies_ = static_cast<Copy*>(__builtin_realloc(copies_, (count_ + 1) * sizeof(Copy)));
    Copy& copy = copies_[count_++] = {to, Bytes, closed_groups_};
    load_words_past_ends<Bytes / 4>(from, copy.words);
    __builtin_memset(to, 0xff, Bytes);
  }
  void close_group() { ++closed_groups_; }
  template <int Groups>
  void wait_for_all_but() {
    int pending = 0;
    for (int i = 0; i < count_; ++i) {
      if (copies_[i].group < closed_groups_ - Groups) {
        memcpy(copies_[i].to, copies_[i].words, copies_[i].bytes);
      } else {
        copies_[pending++] = copies_[i];
      }
    }
    count_ = pending;
  }

 private:
  struct Copy {
    void* to;
    int bytes;
    int group;
    unsigned words[4];
  };

  Copy* copies_ = nullptr;
  int count_ = 0;
  int closed_groups_ = 0;
};

// Memory that is still poisoned reads as not initialised.
struct HostMbarrier {
  int missing_bytes;
  unsigned arrivals : 15;
  unsigned missing_arrivals : 15;
  unsigned phase : 1;
  unsigned is_poison : 1;

  void take(int arrived, int bytes) {
    if (is_poison) emulated->fail("it uses an mbarrier that is not initialised");
    if (int(missing_arrivals) < arrived) emulated->fail("an mbarrier has more arrivals than it counts on");
    missing_arrivals -= arrived;
    missing_bytes -= bytes;
    if (missing_arrivals != 0 || missing_bytes != 0) return;
    missing_arrivals = arrivals;
    phase ^= 1;
    emulated->wake_sleepers();
  }
};

template <class T>
inline T* host_in_block(T* own, int rank) {
  return reinterpret_cast<T*>(emulated->peer_shared(rank) + (reinterpret_cast<char*>(own) - shared_base()));
}

// A box of a tensor, and its place in shared memory.
struct HostBox {
  EmulatedTensorMap map;
  long long corner[5];
  long offset;

  HostBox(const void* encoded, const long long* coordinates, int rank, const void* place)
      : offset(static_cast<const char*>(place) - shared_base()) {
    memcpy(&map, encoded, sizeof map);
    for (int axis = 0; axis < rank; ++axis) corner[axis] = int(coordinates[axis]);
    if (rank != map.rank) emulated->fail("a TMA copy has another rank than its map");
    if (offset % 128 != 0 || corner[0] * map.strides[0] % 16 != 0) emulated->fail("a TMA copy is misaligned");
    if (offset < 0 || offset + bytes() > emulated->shared_bytes) emulated->fail("a TMA copy overruns shared memory");
  }

  long bytes() const {
    long total = map.strides[0];
    for (int axis = 0; axis < map.rank; ++axis) total *= map.counts[axis];
    return total;
  }

  // Calls visit(offset in shared memory, address, bytes inside the tensor) for each 16 bytes of the box.
  template <class Visit>
  void for_each_piece(Visit visit) const {
    for (long byte = 0, total = bytes(); byte < total; byte += 16) {
      char* address = map.address;
      long long inside = 16;
      long position = byte / map.strides[0];
      for (int axis = 0; axis < map.rank; position /= map.counts[axis++]) {
        const long long at = corner[axis] + position % map.counts[axis] * map.steps[axis];
        if (at < 0 || at >= map.sizes[axis]) inside = 0;
        if (inside > 0) address += at * map.strides[axis];
        if (axis == 0 && inside > 0 && (map.sizes[0] - at) * map.strides[0] < 16)
          inside = (map.sizes[0] - at) * map.strides[0];
      }
      visit((offset + byte) ^ ((offset + byte) >> 7 & map.swizzle_mask) << 4, address, inside);
    }
  }
};

// A TMA load spoils its place at once, and lands only when its mbarrier is waited for.
static struct HostBoxCopy* host_pending_loads;

struct HostBoxCopy {
  HostBox box;
  char* shared;
  void* mbarrier;
  HostBoxCopy* next;

  void land() const {
    box.for_each_piece([&](long offset, const char* address, long inside) {
      __builtin_memset(shared + offset, 0, 16);
      memcpy(shared + offset, address, inside);
      memcpy(emulated->fenced_shared + offset, shared + offset, 16);
    });
    static_cast<HostMbarrier*>(mbarrier)->take(0, box.bytes());
  }

  static void finish_all(void* mbarrier, bool lands) {
    for (HostBoxCopy** link = &host_pending_loads; *link;) {
      HostBoxCopy* copy = *link;
      if (copy->mbarrier != mbarrier) {
        link = &copy->next;
        continue;
      }
      *link = copy->next;
      if (lands) copy->land();
      __builtin_free(copy);
    }
  }
};

inline void host_leave() {
  for (const HostBoxCopy* copy = host_pending_loads; copy && *emulated->live_threads == 1; copy = copy->next) {
    if (copy->shared == shared_base()) emulated->fail("a block leaves before a TMA load has landed in it");
  }
}

inline void init_mbarrier(void* mbarrier, unsigned arrivals = 1) {
  HostBoxCopy::finish_all(mbarrier, false);  // a launch that failed may have left some
  *static_cast<HostMbarrier*>(mbarrier) = {0, arrivals, arrivals};
}

inline void expect_bytes(void* mbarrier, int bytes) { static_cast<HostMbarrier*>(mbarrier)->take(1, -bytes); }

inline void send_word(unsigned word, void* place, void* mbarrier, int rank) {
  memcpy(host_in_block(place, rank), &word, sizeof word);
  host_in_block(static_cast<HostMbarrier*>(mbarrier), rank)->take(0, 4);
}

inline void wait_for_phase(void* mbarrier, int phase) {
  if (static_cast<HostMbarrier*>(mbarrier)->is_poison)
    emulated->fail("it waits on an mbarrier that is not initialised");
  while (static_cast<HostMbarrier*>(mbarrier)->phase == phase) {
    HostBoxCopy::finish_all(mbarrier, true);
    if (static_cast<HostMbarrier*>(mbarrier)->phase == phase) emulated->sleep();
  }
}

// ---- launching

template <int... Positions, class... Parameters>
inline void host_launch(void (*kernel)(Parameters...), void** parameters) {
  if constexpr (sizeof...(Positions) == sizeof...(Parameters)) {
    kernel(*static_cast<Parameters*>(parameters[Positions])...);
  } else {
    host_launch<Positions..., sizeof...(Positions)>(kernel, parameters);
  }
}

#define HOST_ENTRY(kernel)                                                           \
  extern "C" void emulated_kernel(const EmulatedThread* thread, void** parameters) { \
    emulated = thread;                                                               \
    host_launch<>(kernel, parameters);                                               \
    host_leave();                                                                    \
  }
