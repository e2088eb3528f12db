//: __global__
#ifdef __CUDA_ARCH__  // the emulator has host implementations of these

//: shared_base
inline char* shared_base() {
  extern __shared__ __align__(16) char base[];
  return base;
}

//: load_words store_words
template <int N>
struct alignas(4 * N) Words {
  unsigned at[N];
};

//: load_words
template <int N>
inline void load_words(const void* address, unsigned* words) {
  const Words<N> loaded = *static_cast<const Words<N>*>(address);
#pragma unroll
  for (int i = 0; i < N; ++i) words[i] = loaded.at[i];
}

//: load_words_past_ends
// Memory is mapped in far larger pieces than a vector, so one that holds any of a tensor is safe to read whole.
template <int N>
inline void load_words_past_ends(const void* address, unsigned* words) {
  load_words<N>(address, words);
}

//: load_vector_once
// The vector takes no room in L1, and is the first to leave L2, so that activations stay there.
inline void load_vector_once(const void* address, unsigned* words) {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address), "l"(policy));
}

//: mma_16x8x16
// A whole warp adds the product of a 16 x 16 and a 16 x 8 matrix to its sums. The PTX manual has the registers' layout.
template <bool IsBFloat16>
inline void mma_16x8x16(float* sums, const unsigned (&a)[4], const unsigned (&b)[2]) {
#define NVFUSER_MMA(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "                  \
               "{%8, %9}, {%0, %1, %2, %3};"                                \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IsBFloat16) {
    NVFUSER_MMA("bf16");
  } else {
    NVFUSER_MMA("f16");
  }
}

//: load_matrices
// A warp loads Count matrices of 8 x 8 narrow elements. Each lane names one row, and gets a pair of each matrix.
template <int Count, bool Transposes>
inline void load_matrices(const void* row, unsigned* pairs) {
#define NVFUSER_LOAD_MATRICES(form, operands, ...)                           \
  asm volatile("ldmatrix.sync.aligned.m8n8" form ".shared.b16 " operands ";" \
               : __VA_ARGS__                                                 \
               : "r"(unsigned(__cvta_generic_to_shared(row)))                \
               : "memory")
#define NVFUSER_FOR_COUNT(order)                                                                                  \
  if constexpr (Count == 1) NVFUSER_LOAD_MATRICES(".x1" order, "{%0}, [%1]", "=r"(pairs[0]));                     \
  if constexpr (Count == 2) NVFUSER_LOAD_MATRICES(".x2" order, "{%0, %1}, [%2]", "=r"(pairs[0]), "=r"(pairs[1])); \
  if constexpr (Count == 4)                                                                                       \
  NVFUSER_LOAD_MATRICES(".x4" order, "{%0, %1, %2, %3}, [%4]", "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]),    \
                        "=r"(pairs[3]))
  if constexpr (Transposes) {
    NVFUSER_FOR_COUNT(".trans");
  } else {
    NVFUSER_FOR_COUNT("");
  }
}

//: fma_pairs
template <bool IsBFloat16>
inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  if constexpr (IsBFloat16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

//: masked_xor
// It is (word & mask) ^ flips, which the compiler would make two instructions of.
inline unsigned masked_xor(unsigned word, unsigned mask, unsigned flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

//: funnel_shift
inline unsigned funnel_shift(unsigned low, unsigned high, unsigned bits) { return __funnelshift_r(low, high, bits); }

//: prefetch
inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

//: wait_for_previous_kernel
// Under programmatic dependent launch, this waits for the kernel before.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

//: admit_next_kernel
inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

//: store_words
template <int N>
inline void store_words(void* address, const unsigned* words) {
  Words<N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.at[i] = words[i];
  *static_cast<Words<N>*>(address) = stored;
}

//: atomic_add
// As in torch, the float version flushes subnormal numbers to zero.
inline void atomic_add(float* at, float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at), "f"(x)); }
inline void atomic_add(double* at, double x) { asm volatile("red.global.add.f64 [%0], %1;" ::"l"(at), "d"(x)); }
inline void atomic_add(int* at, int x) { asm volatile("red.global.add.s32 [%0], %1;" ::"l"(at), "r"(x)); }
inline void atomic_add(int64* at, int64 x) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(at), "l"(x)); }

//: atomic_maximum
inline void atomic_maximum(int* at, int x) { asm volatile("red.global.max.s32 [%0], %1;" ::"l"(at), "r"(x)); }
inline void atomic_maximum(int64* at, int64 x) { asm volatile("red.global.max.s64 [%0], %1;" ::"l"(at), "l"(x)); }

//: shuffle_word
inline unsigned shuffle_word(unsigned word, int lane_mask) { return __shfl_xor_sync(~0U, word, lane_mask); }

//: warp_or
inline unsigned warp_or(unsigned word) {
#if __CUDA_ARCH__ >= 800
  asm volatile("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(word));
#else
  for (int distance = 16; distance > 0; distance /= 2) word |= shuffle_word(word, distance);
#endif
  return word;
}

//: block_sync
inline void block_sync() { __syncthreads(); }

//: cluster_announce_start
inline void cluster_announce_start() { asm volatile("barrier.cluster.arrive.relaxed;"); }

//: cluster_wait
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

//: shared_address
inline unsigned shared_address(const void* address) { return unsigned(__cvta_generic_to_shared(address)); }

//: CopyQueue
// A thread's copies into shared memory, which land while it goes on. They are waited for in groups, oldest first.
struct CopyQueue {
  template <int Bytes>
  void request(void* to, const void* from) {
    if constexpr (Bytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes)
                   : "memory");
    }
  }
  void close_group() { asm volatile("cp.async.commit_group;"); }
  template <int Groups>
  void wait_for_all_but() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
  }
};

//: init_mbarrier
// The phase of an mbarrier flips each time that all its arrivals and the expected bytes have come.
inline void init_mbarrier(void* mbarrier, int arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               :
               : "r"(shared_address(mbarrier)), "r"(arrivals)
               : "memory");
}

//: expect_bytes
inline void expect_bytes(void* mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes)
               : "memory");
}

//: send_word
// Stores to distributed shared memory: the same place in another block of the cluster, whose mbarrier it signals.
inline void send_word(unsigned word, void* place, void* mbarrier, int rank) {
  const auto remote = [rank](const void* own) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
    return address;
  };
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(remote(place)),
               "r"(word), "r"(remote(mbarrier))
               : "memory");
}

//: wait_for_phase
inline void wait_for_phase(void* mbarrier, int phase) {
  for (unsigned has_flipped = 0; !has_flipped;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(has_flipped)
                 : "r"(shared_address(mbarrier)), "r"(phase)
                 : "memory");
  }
}

//: half_to_float
inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

//: floats_to_halves
inline unsigned floats_to_halves(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

//: floats_to_bfloats
inline unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffU : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(high) << 16 | rounded(low);
#endif
}

//: maximum
#if __CUDA_ARCH__ >= 800
inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

//: minimum
#if __CUDA_ARCH__ >= 800
inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

//: hardware_exp2
inline float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: hardware_reciprocal_of_normal
inline float hardware_reciprocal_of_normal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: hardware_div
inline float hardware_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

//: hardware_tanh
inline float hardware_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

//: multiply_high
inline unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }

//: fail_assertion
inline void fail_assertion(const char* message) { __assertfail(message, "nvfuser", 0, "generated kernel", 1); }

//: __global__
#endif
