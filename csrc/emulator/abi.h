// What an emulated kernel and the scheduler that runs it know of each other. The text of this file is also put
// ahead of every kernel, so it includes nothing.
#ifndef NVFUSER_EMULATOR_ABI
#define NVFUSER_EMULATOR_ABI

struct EmulatedIndex {
  unsigned x, y, z;
};

constexpr int kWordsInLane = 6;

/// What the emulator keeps in a tensor map. Axes go innermost first, and strides count bytes.
struct EmulatedTensorMap {
  char* address;
  long long sizes[5];
  long long strides[5];
  /// The elements that a copy takes along each axis, and how far apart they are.
  short counts[5];
  short steps[5];
  short rank;
  /// An address is flipped in these of its bits 4 to 6 by its bits 7 to 9.
  short swizzle_mask;
};

/// The scheduler rewrites the first fields whenever it switches threads.
struct EmulatedThread {
  EmulatedIndex thread;
  EmulatedIndex block;
  EmulatedIndex grid;
  char* shared;
  /// The block's shared memory as TMA is sure to see it.
  char* fenced_shared;
  /// How many of the block's threads have not left.
  const unsigned long* live_threads;
  /// The registers that the block's threads have given up, and that no other has taken.
  int* spare_registers;
  int block_threads;
  long shared_bytes;

  unsigned (*shuffle)(unsigned word, int lane_mask);
  /// Offers kWordsInLane words to the warp, and returns those of all its lanes, which last until the next exchange.
  const unsigned* (*share_in_warp)(const unsigned* words);
  void (*block_sync)();
  /// A second barrier of the block, which counts this many threads.
  void (*role_sync)(int threads);
  void (*cluster_arrive)();
  void (*cluster_wait)();
  char* (*peer_shared)(int rank);
  /// A sleeper runs again only after another thread has woken them all.
  void (*sleep)();
  void (*wake_sleepers)();
  /// Ends the launch; it does not return.
  void (*fail)(const char* message);
};

using EmulatedKernel = void (*)(const EmulatedThread* thread, void** parameters);

#endif
