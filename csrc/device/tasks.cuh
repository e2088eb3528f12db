//: Tasks
// Independent tasks that run the same code. Each has the blocks from its start up to the next one's, along the grid's
// x. A slot that is not in use starts beyond any grid.
template <class Task, int Room>
struct alignas(16) Tasks {
  Task tasks[Room];
  unsigned starts[Room];

  static constexpr int first_step(int step = 1) { return 2 * step < Room ? first_step(2 * step) : step; }

  void run() const {
    constexpr int kFirstStep = first_step();
    int slot = 0;
#pragma unroll
    for (int step = kFirstStep; step > 0; step /= 2) {
      if (slot + step < Room && blockIdx.x >= starts[slot + step]) slot += step;
    }
    tasks[slot].run(blockIdx.x - starts[slot]);
  }
};
