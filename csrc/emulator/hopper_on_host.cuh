// These are host implementations of device/hopper.cuh. They follow the PTX manual, and share no code with the
// generator, so that an error in a layout cannot cancel. Addresses count from the block's first byte of shared memory.

inline char* piped_base() { return shared_base(); }
inline unsigned shared_address(const void* address) { return static_cast<const char*>(address) - shared_base(); }
inline int uniform_warp() { return threadIdx.x / 32; }
inline void pin_register(float&) {}

template <int From, int To>
inline void set_registers() {
  static_assert(To % 8 == 0 && 24 <= To && To <= 256);
  if (From != 65536 / emulated->block_threads / 8 * 8) emulated->fail("it mistakes how many registers it starts with");
  while (*emulated->spare_registers < To - From) emulated->sleep();
  *emulated->spare_registers -= To - From;
  if (To < From) emulated->wake_sleepers();
}

inline void arrive_at(void* mbarrier) { static_cast<HostMbarrier*>(mbarrier)->take(1, 0); }
inline void arrive_in_block(void* mbarrier, int rank) { arrive_at(host_in_block(mbarrier, rank)); }

inline void add_bytes(void* mbarrier, int bytes) { static_cast<HostMbarrier*>(mbarrier)->take(0, -bytes); }

template <int Threads>
inline void role_sync() {
  emulated->role_sync(Threads);
}

template <int Blocks, class Map, int Rank>
inline void copy_box(void* to, const Map& map, const long long (&corner)[Rank], void* mbarrier) {
  const HostBox box(&map, corner, Rank, to);
  for (int rank = 0; rank < Blocks; ++rank) {
    auto* copy = static_cast<HostBoxCopy*>(__builtin_malloc(sizeof(HostBoxCopy)));
    *copy = {box, Blocks == 1 ? shared_base() : emulated->peer_shared(rank),
             Blocks == 1 ? mbarrier : host_in_block(mbarrier, rank), host_pending_loads};
    __builtin_memset(copy->shared + box.offset, 0xff, box.bytes());
    host_pending_loads = copy;
  }
  emulated->wake_sleepers();
}

// It cannot tell whose writes are whose, so it takes in those of the whole block so far.
inline void fence_async_proxy() { memcpy(emulated->fenced_shared, shared_base(), emulated->shared_bytes); }

// A store may read shared memory at any time from its issue to the wait for it, so that must be fenced at the start and
// the same at the end.
class StoreQueue {
 public:
  ~StoreQueue() {
    if (oldest_) emulated->fail("a thread leaves before its TMA store has read shared memory");
  }

  template <class Map, int Rank>
  void store_box(const Map& map, const long long (&corner)[Rank], const void* from) {
    issue(HostBox(&map, corner, Rank, from));
  }
  void close_group() { ++closed_groups_; }
  template <int Groups>
  void wait_for_all_but() {
    finish_before(closed_groups_ - Groups);
  }

 private:
  struct Store {
    HostBox box;
    int group;
    Store* next;

    // What the box held at the issue follows the struct.
    char* seen_at(long offset) { return reinterpret_cast<char*>(this + 1) + (offset - box.offset); }
  };

  __attribute__((noinline)) void issue(const HostBox& box) {
    for (int axis = 0; axis < box.map.rank; ++axis) {
      if (box.corner[axis] < 0) emulated->fail("a TMA store starts before its tensor");
    }
    Store** link = &oldest_;
    while (*link) link = &(*link)->next;
    Store* store = *link = static_cast<Store*>(__builtin_malloc(sizeof(Store) + box.bytes()));
    *store = {box, closed_groups_, nullptr};
    memcpy(store->seen_at(box.offset), shared_base() + box.offset, box.bytes());
    box.for_each_piece([](long offset, char*, long inside) {
      if (inside % 16 != 0) emulated->fail("a TMA store overruns a row that ends within 16 bytes");
      if (__builtin_memcmp(shared_base() + offset, emulated->fenced_shared + offset, inside) != 0)
        emulated->fail("a TMA store reads shared memory that was written after the last proxy fence");
    });
  }

  __attribute__((noinline)) void finish_before(int group) {
    while (oldest_ && oldest_->group < group) {
      Store* store = oldest_;
      store->box.for_each_piece([&](long offset, char* address, long inside) {
        if (__builtin_memcmp(shared_base() + offset, store->seen_at(offset), inside) != 0)
          emulated->fail("shared memory changes while a TMA store reads it");
        memcpy(address, shared_base() + offset, inside);
      });
      oldest_ = store->next;
      __builtin_free(store);
    }
  }

  Store* oldest_ = nullptr;
  int closed_groups_ = 0;
};

// Lanes 8 m to 8 m + 7 name the rows of matrix m, and lanes 4 r to 4 r + 3 hold row r of every matrix.
__attribute__((noinline)) inline void store_matrices(void* row, const unsigned (&pairs)[4]) {
  if (shared_address(row) % 16 != 0) emulated->fail("a row of stmatrix is misaligned");
  const unsigned own[kWordsInLane] = {shared_address(row)};
  const unsigned* lanes = emulated->share_in_warp(own);
  const unsigned lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix)
    memcpy(shared_base() + lanes[(8 * matrix + lane / 4) * kWordsInLane] + lane % 4 * 4, &pairs[matrix], 4);
}

// A product reads shared memory only when it is waited for, and until then its accumulators hold NaN.
class WgmmaQueue {
 public:
  void fence() { is_fenced_ = true; }

  template <bool IsBFloat16, int Columns, bool TransposesA, bool TransposesB>
  void multiply(float* sums, unsigned long long a, unsigned long long b) {
    issue({sums, nullptr, {a, TransposesA}, {b, TransposesB}, Columns, IsBFloat16, closed_groups_});
  }

  void close_group() {
    ++closed_groups_;
    is_fenced_ = false;
  }

  template <int Groups>
  void wait_for_all_but() {
    finish_before(closed_groups_ - Groups);
    shuffle_word(0, 0);  // the whole warp waits
  }

 private:
  struct Operand {
    unsigned long long descriptor;
    bool is_transposed;

    void read_row(int row, bool is_bfloat16, float (&elements)[16]) const {
      const auto field = [&](int bit) { return int(descriptor >> bit & 0x3fff) << 4; };
      for (int k = 0; k < 16; ++k) {
        const int address =
            field(0) + (is_transposed ? row / 64 * field(16) + row % 64 * 2 + k / 8 * field(32) + k % 8 * 128
                                      : row / 8 * field(32) + row % 8 * 128 + 2 * k);
        const int mask = descriptor >> 62 == 0 ? 0 : 15 >> (descriptor >> 62);
        unsigned short bits;
        memcpy(&bits, shared_base() + (address ^ (address >> 7 & mask) << 4), sizeof bits);
        elements[k] = is_bfloat16 ? host_half_of<true>(bits, 0) : host_half_of<false>(bits, 0);
      }
    }
  };

  struct Product {
    float* registers;
    /// The accumulators' true values, which all the pending products into them share.
    float* sums;
    Operand a, b;
    int columns;
    bool is_bfloat16;
    int group;
  };

  static constexpr int kMostPending = 64;

  float* sums_behind(const float* registers, int first) const {
    for (int i = first; i < count_; ++i) {
      if (pending_[i].registers == registers) return pending_[i].sums;
    }
    return nullptr;
  }

  __attribute__((noinline)) void issue(Product product) {
    if (count_ == kMostPending) emulated->fail("its wgmma are never waited for");
    product.sums = sums_behind(product.registers, 0);
    if (!product.sums) {
      if (!is_fenced_) emulated->fail("a wgmma uses registers with no fence before it");
      product.sums = static_cast<float*>(__builtin_malloc(2 * product.columns));
      memcpy(product.sums, product.registers, 2 * product.columns);
      __builtin_memset(product.registers, 0xff, 2 * product.columns);
    }
    pending_[count_++] = product;
  }

  // A thread has rows r and r + 8 of its warp's 16, and two neighbouring columns in every 8.
  static void compute(const Product& product) {
    const int lane = threadIdx.x % 32;
    float rows[2][16];
    for (int half = 0; half < 2; ++half)
      product.a.read_row(threadIdx.x / 32 % 4 * 16 + lane / 4 + 8 * half, product.is_bfloat16, rows[half]);
    for (int i = 0; i < product.columns / 4; ++i) {
      float column[16];
      product.b.read_row(i / 2 * 8 + lane % 4 * 2 + i % 2, product.is_bfloat16, column);
      for (int half = 0; half < 2; ++half) {
        float& sum = product.sums[i / 2 * 4 + 2 * half + i % 2];
        double exact = sum;
        for (int k = 0; k < 16; ++k) exact += double(rows[half][k]) * column[k];
        sum = float(exact);
      }
    }
  }

  __attribute__((noinline)) void finish_before(int group) {
    int done = 0;
    for (; done < count_ && pending_[done].group < group; ++done) {
      const Product& product = pending_[done];
      compute(product);
      if (sums_behind(product.registers, done + 1)) continue;
      memcpy(product.registers, product.sums, 2 * product.columns);
      __builtin_free(product.sums);
    }
    count_ -= done;
    __builtin_memmove(pending_, pending_ + done, count_ * sizeof(Product));
  }

  Product pending_[kMostPending];
  int count_ = 0;
  int closed_groups_ = 0;
  bool is_fenced_ = false;
};
