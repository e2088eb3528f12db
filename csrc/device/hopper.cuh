//: TensorMap
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

//: __global__
#ifdef __CUDA_ARCH__  // the emulator has host implementations of these

//: piped_base
// It is the same memory as shared_base's, with the alignment that the swizzle needs.
inline char* piped_base() {
  extern __shared__ __align__(1024) char piped[];
  return piped;
}

//: uniform_warp
// The shuffle tells the compiler that all lanes agree, so what follows from the result stays in uniform registers.
inline int uniform_warp() { return __shfl_sync(~0U, int(threadIdx.x / 32), 0); }

//: set_registers
template <int From, int To>
inline void set_registers() {
  if constexpr (To > From) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(To));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(To));
  }
}

//: arrive_at
inline void arrive_at(void* mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

//: arrive_in_block
inline void arrive_in_block(void* mbarrier, int rank) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               :
               : "r"(shared_address(mbarrier)), "r"(rank)
               : "memory");
}

//: add_bytes
inline void add_bytes(void* mbarrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes)
               : "memory");
}

//: role_sync
// The first Threads of the block wait for each other. Unlike bar.sync, this allows a warp to have diverged.
template <int Threads>
inline void role_sync() {
  asm volatile("barrier.sync 1, %0;" ::"n"(Threads) : "memory");
}

//: fence_async_proxy
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

//: NVFUSER_FOR_RANK
// The coordinates of a box are the first five operands of an instruction, which names as many as it has.
#define NVFUSER_CORNER(at) \
  "r"(int(at[0])), "r"(int(at[1 % Rank])), "r"(int(at[2 % Rank])), "r"(int(at[3 % Rank])), "r"(int(at[4 % Rank]))
#define NVFUSER_FOR_RANK(instruction)                             \
  if constexpr (Rank == 1) instruction("1d", "{%0}");             \
  if constexpr (Rank == 2) instruction("2d", "{%0, %1}");         \
  if constexpr (Rank == 3) instruction("3d", "{%0, %1, %2}");     \
  if constexpr (Rank == 4) instruction("4d", "{%0, %1, %2, %3}"); \
  if constexpr (Rank == 5) instruction("5d", "{%0, %1, %2, %3, %4}")

//: copy_box
// The box goes to this block, or to all the Blocks of its cluster.
template <int Blocks, int Rank>
inline void copy_box(void* to, const TensorMap& map, const int64 (&corner)[Rank], void* mbarrier) {
#define NVFUSER_COPY(rank, names, multicast, mask)                                                           \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               " [%5], [%6, " names "], [%7]" mask ";"                                                       \
               :                                                                                             \
               : NVFUSER_CORNER(corner), "r"(shared_address(to)), "l"(&map), "r"(shared_address(mbarrier)),  \
                 "h"(static_cast<unsigned short>((1 << Blocks) - 1))                                         \
               : "memory")
#define NVFUSER_COPY_TO_ONE(rank, names) NVFUSER_COPY(rank, names, "", "")
#define NVFUSER_COPY_TO_ALL(rank, names) NVFUSER_COPY(rank, names, ".multicast::cluster", ", %8")
  if constexpr (Blocks == 1) {
    NVFUSER_FOR_RANK(NVFUSER_COPY_TO_ONE);
  } else {
    NVFUSER_FOR_RANK(NVFUSER_COPY_TO_ALL);
  }
}

//: StoreQueue
// A thread's TMA stores, which read shared memory while it goes on. They are waited for in groups, oldest first.
struct StoreQueue {
  template <int Rank>
  void store_box(const TensorMap& map, const int64 (&corner)[Rank], const void* from) {
#define NVFUSER_STORE(rank, names)                                                                  \
  asm volatile("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%5, " names "], [%6];" \
               :                                                                                    \
               : NVFUSER_CORNER(corner), "l"(&map), "r"(shared_address(from))                       \
               : "memory")
    NVFUSER_FOR_RANK(NVFUSER_STORE);
  }
  void close_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
  template <int Groups>
  void wait_for_all_but() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Groups) : "memory");
  }
};

//: store_matrices
// A warp stores four matrices of 8 x 8 narrow elements. Each lane names one row, and has a pair of each matrix.
inline void store_matrices(void* row, const unsigned (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

//: pin_register
// No use of the value can move across this. The compiler does not know that a wgmma goes on after it is issued.
inline void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

//: WgmmaQueue
// clang-format off
#define NVFUSER_NAMES_0 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NVFUSER_NAMES_1 NVFUSER_NAMES_0 ", " "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NVFUSER_NAMES_2 NVFUSER_NAMES_1 ", " "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NVFUSER_NAMES_3 NVFUSER_NAMES_2 ", " "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define NVFUSER_4_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define NVFUSER_16_SUMS(i) NVFUSER_4_SUMS(i), NVFUSER_4_SUMS(i + 4), NVFUSER_4_SUMS(i + 8), NVFUSER_4_SUMS(i + 12)
#define NVFUSER_SUMS_0 NVFUSER_16_SUMS(0), NVFUSER_16_SUMS(16)
#define NVFUSER_SUMS_1 NVFUSER_SUMS_0, NVFUSER_16_SUMS(32), NVFUSER_16_SUMS(48)
#define NVFUSER_SUMS_2 NVFUSER_SUMS_1, NVFUSER_16_SUMS(64), NVFUSER_16_SUMS(80)
#define NVFUSER_SUMS_3 NVFUSER_SUMS_2, NVFUSER_16_SUMS(96), NVFUSER_16_SUMS(112)
#define NVFUSER_WGMMA_OF(type, columns, size, inputs)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" NVFUSER_NAMES_##size "}, " \
               inputs ";" : NVFUSER_SUMS_##size : "l"(a), "l"(b), "n"(int(TransposesA)), "n"(int(TransposesB)))
#define NVFUSER_WGMMA(columns, size, inputs)                                                       \
  if constexpr (Columns == columns && IsBFloat16) NVFUSER_WGMMA_OF("bf16", columns, size, inputs); \
  if constexpr (Columns == columns && !IsBFloat16) NVFUSER_WGMMA_OF("f16", columns, size, inputs)
// clang-format on

// A warpgroup's products, which run while it goes on. They are waited for in groups, oldest first.
struct WgmmaQueue {
  void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  // Adds the product of 64 x 16 and 16 x Columns elements of shared memory, which `a` and `b` describe.
  template <bool IsBFloat16, int Columns, bool TransposesA, bool TransposesB>
  void multiply(float* sums, uint64 a, uint64 b) {
    NVFUSER_WGMMA(64, 0, "%32, %33, 1, 1, 1, %34, %35");
    NVFUSER_WGMMA(128, 1, "%64, %65, 1, 1, 1, %66, %67");
    NVFUSER_WGMMA(192, 2, "%96, %97, 1, 1, 1, %98, %99");
    NVFUSER_WGMMA(256, 3, "%128, %129, 1, 1, 1, %130, %131");
  }
  void close_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  template <int Groups>
  void wait_for_all_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Groups) : "memory");
  }
};

//: __global__
#endif
