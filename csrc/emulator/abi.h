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
  const char* address;
  long long sizes[3];
  long long strides[3];
  long long box[2];
};

/// The scheduler rewrites the first fields whenever it switches threads.
struct EmulatedThread {
  EmulatedIndex thread;
  EmulatedIndex block;
  EmulatedIndex grid;
  char* shared;
  /// The registers that the block's threads have given up, and that no other has taken.
  int* spare_registers;
  int block_threads;

  unsigned (*shuffle)(unsigned word, int lane_mask);
  /// Offers kWordsInLane words to the warp, and returns those of all its lanes, which last until the next exchange.
  const unsigned* (*share_in_warp)(const unsigned* words);
  void (*block_sync)();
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
