#include "emulator/scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <random>
#include <utility>

#include "emulator/fiber.h"
#include "support/require.h"

namespace nvfuser::emulator {
namespace {

constexpr size_t kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

/// Address space for fibers, of which they touch little. It is kept between launches.
class Stacks {
 public:
  char* take() {
    if (free_.empty()) {
      constexpr size_t kAtOnce = 1024;
      void* fresh = mmap(nullptr, kAtOnce * kStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      NVF_REQUIRE(fresh != MAP_FAILED, "the emulator ran out of memory for its threads");
      madvise(fresh, kAtOnce * kStackBytes, MADV_NOHUGEPAGE);
      for (size_t i = 0; i < kAtOnce; ++i) free_.push_back(static_cast<char*>(fresh) + i * kStackBytes);
    }
    char* stack = free_.back();
    free_.pop_back();
    return stack;
  }

  void give_back(char*& stack) {
    if (stack) free_.push_back(std::exchange(stack, nullptr));
  }

 private:
  std::vector<char*> free_;
};

struct Thread {
  Fiber fiber;
  char* stack = nullptr;
  bool is_done = false;
  /// There are two, so that a lane can offer its next word while others still read its last.
  std::array<unsigned, 2> offered{};
  uint64_t cluster_phase = 0;
};

struct Barrier {
  size_t expected = 0;
  size_t arrived = 0;
  uint64_t phase = 0;
  std::vector<size_t> waiting;
};

/// The blocks that are alive together. Threads are numbered through them.
class Gang {
 public:
  Gang(EmulatedKernel kernel, const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters, size_t blocks,
       std::mt19937_64& random)
      : kernel_(kernel),
        shape_(shape),
        parameters_(parameters),
        block_threads_(shape.threads),
        random_(random),
        threads_(blocks * block_threads_),
        shared_(blocks, std::vector<char>(shared_bytes)),
        fenced_shared_(shared_),
        spare_registers_(blocks),
        live_threads_(blocks),
        warps_(threads_.size() / kWarp, {kWarp}),
        blocks_(blocks, {block_threads_}),
        roles_(blocks),
        everyone_{threads_.size()} {
    running = this;
    view.block_threads = static_cast<int>(block_threads_);
    view.shared_bytes = shared_bytes;
    view.grid = {static_cast<unsigned>(shape.grid[0]), static_cast<unsigned>(shape.grid[1]),
                 static_cast<unsigned>(shape.grid[2])};
  }

  ~Gang() {
    for (Thread& thread : threads_) stacks.give_back(thread.stack);
    running = nullptr;
  }

  Gang(const Gang&) = delete;
  Gang& operator=(const Gang&) = delete;

  /// Blocks are numbered with y fastest, so a cluster's are neighbours.
  void run(int64_t first_block) {
    first_block_ = first_block;
    phases_before_start_ = everyone_.phase;
    for (std::vector<char>& memory : shared_) std::ranges::fill(memory, kPoison);
    fenced_shared_ = shared_;
    std::ranges::fill(spare_registers_, 0);
    std::ranges::fill(live_threads_, block_threads_);
    ready_.resize(threads_.size());
    std::iota(ready_.begin(), ready_.end(), 0);
    for (Thread& thread : threads_) thread.is_done = false;
    while (!ready_.empty() && failure_.empty()) {
      std::swap(ready_[random_() % ready_.size()], ready_.back());
      current_ = ready_.back();
      ready_.pop_back();
      resume();
    }
    NVF_REQUIRE(failure_.empty(), "an emulated kernel failed: {}", failure_);
    NVF_REQUIRE(std::ranges::all_of(threads_, &Thread::is_done),
                "an emulated kernel failed: some threads wait at a barrier or shuffle that others never reach");
  }

 private:
  void resume() {
    Thread& thread = threads_[current_];
    const int64_t block = first_block_ + static_cast<int64_t>(current_ / block_threads_);
    view.thread = {static_cast<unsigned>(current_ % block_threads_), 0, 0};
    view.block = {static_cast<unsigned>(block / shape_.grid[1] % shape_.grid[0]),
                  static_cast<unsigned>(block % shape_.grid[1]),
                  static_cast<unsigned>(block / shape_.grid[1] / shape_.grid[0])};
    view.shared = shared_[current_ / block_threads_].data();
    view.fenced_shared = fenced_shared_[current_ / block_threads_].data();
    view.live_threads = &live_threads_[current_ / block_threads_];
    view.spare_registers = &spare_registers_[current_ / block_threads_];
    if (!thread.stack) {
      thread.stack = stacks.take();
      // The stacks are staggered, or their tops would all compete for the same cache sets.
      thread.fiber.prepare(thread.stack, kStackBytes - 64 * (current_ % 512), thread_main);
    }
    home_.switch_to(thread.fiber);
    if (thread.is_done) stacks.give_back(thread.stack);
  }

  static void thread_main() {
    Fiber::begin(running->home_);
    running->kernel_(&view, running->parameters_);
    running->finish_thread();
  }

  [[noreturn]] void finish_thread() {
    threads_[current_].is_done = true;
    --live_threads_[current_ / block_threads_];
    threads_[current_].fiber.exit_to(home_);
  }

  [[noreturn]] void fail_launch(const char* message) {
    failure_ = message;
    finish_thread();
  }

  /// Returns the phase to wait for.
  uint64_t arrive(Barrier& barrier) {
    const uint64_t phase = barrier.phase;
    if (++barrier.arrived == barrier.expected) {
      barrier.arrived = 0;
      ++barrier.phase;
      ready_.insert(ready_.end(), barrier.waiting.begin(), barrier.waiting.end());
      barrier.waiting.clear();
    }
    return phase;
  }

  void wait(Barrier& barrier, uint64_t phase) {
    (barrier.phase == phase ? barrier.waiting : ready_).push_back(current_);
    threads_[current_].fiber.switch_to(home_);
  }

  void sync(Barrier& barrier) { wait(barrier, arrive(barrier)); }

  void sync_role(size_t threads) {
    Barrier& role = roles_[current_ / block_threads_];
    if (threads % kWarp != 0 || (role.arrived != 0 && role.expected != threads))
      fail_launch("the threads at a barrier do not agree on a count of whole warps");
    role.expected = threads;
    sync(role);
  }

  unsigned shuffle(unsigned word, int lane_mask) {
    if (block_threads_ % kWarp != 0) fail_launch("it shuffles in a block that is not made of whole warps");
    Barrier& warp = warps_[current_ / kWarp];
    const size_t parity = warp.phase % 2;
    threads_[current_].offered[parity] = word;
    sync(warp);
    return threads_[current_ ^ lane_mask].offered[parity];
  }

  const unsigned* share_in_warp(const unsigned* words) {
    if (block_threads_ % kWarp != 0) fail_launch("it multiplies in a block that is not made of whole warps");
    Barrier& warp = warps_[current_ / kWarp];
    shared_words_.resize(2 * threads_.size() * kWordsInLane);
    unsigned* all = &shared_words_[(current_ / kWarp * 2 + warp.phase % 2) * kWarp * kWordsInLane];
    std::copy_n(words, kWordsInLane, all + current_ % kWarp * kWordsInLane);
    sync(warp);
    return all;
  }

  Barrier& cluster() {
    if (shape_.cluster == 1) fail_launch("it uses a cluster, but was launched without one");
    return everyone_;
  }

  char* peer_shared(int rank) {
    if (cluster().phase == phases_before_start_)
      fail_launch("it touches the shared memory of a block that may not have started");
    if (live_threads_.at(rank) == 0) fail_launch("it touches the shared memory of a block that has left");
    return shared_[rank].data();
  }

  EmulatedKernel kernel_;
  const kir::LaunchShape& shape_;
  void** parameters_;
  size_t block_threads_;
  std::mt19937_64& random_;
  std::vector<Thread> threads_;
  std::vector<std::vector<char>> shared_;
  std::vector<std::vector<char>> fenced_shared_;
  std::vector<int> spare_registers_;
  std::vector<size_t> live_threads_;
  /// Each warp has two places, for the same reason as a thread's `offered`.
  std::vector<unsigned> shared_words_;
  std::vector<Barrier> warps_;
  std::vector<Barrier> blocks_;
  std::vector<Barrier> roles_;
  Barrier everyone_;
  Barrier sleepers_{1};
  uint64_t phases_before_start_ = 0;
  int64_t first_block_ = 0;
  std::vector<size_t> ready_;
  size_t current_ = 0;
  Fiber home_;
  std::string failure_;

  static inline Gang* running = nullptr;
  static inline Stacks stacks;
  static EmulatedThread view;
};

EmulatedThread Gang::view{
    .shuffle = [](unsigned word, int lane_mask) { return running->shuffle(word, lane_mask); },
    .share_in_warp = [](const unsigned* words) { return running->share_in_warp(words); },
    .block_sync = [] { running->sync(running->blocks_[running->current_ / running->block_threads_]); },
    .role_sync = [](int threads) { running->sync_role(threads); },
    .cluster_arrive = [] { running->threads_[running->current_].cluster_phase = running->arrive(running->cluster()); },
    .cluster_wait = [] { running->wait(running->cluster(), running->threads_[running->current_].cluster_phase); },
    .peer_shared = [](int rank) { return running->peer_shared(rank); },
    .sleep = [] { running->wait(running->sleepers_, running->sleepers_.phase); },
    .wake_sleepers = [] { running->arrive(running->sleepers_); },
    .fail = [](const char* message) { running->fail_launch(message); },
};

}  // namespace

void run_grid(EmulatedKernel kernel, const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters,
              uint64_t seed) {
  static std::mutex one_launch_at_a_time;
  const std::scoped_lock lock(one_launch_at_a_time);
  const int64_t blocks = product(shape.grid);
  const int64_t together = shape.cluster;
  std::mt19937_64 random(seed);
  std::vector<int64_t> gangs(blocks / together);
  std::iota(gangs.begin(), gangs.end(), 0);
  std::ranges::shuffle(gangs, random);
  Gang gang(kernel, shape, shared_bytes, parameters, together, random);
  for (const int64_t number : gangs) gang.run(number * together);
}

}  // namespace nvfuser::emulator
