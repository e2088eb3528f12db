// The emulator stands in for a GPU only if it notices what would go wrong on one.

#include "emulator/emulator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "emulator/scheduler.h"
#include "float_host.h"
#include "harness.h"

namespace nvfuser::emulator {
namespace {

constexpr int kThreads = 64;

/// A kernel that returns each thread's result.
using Body = float (*)(const EmulatedThread& self);

float* shared_of(const EmulatedThread& self) { return reinterpret_cast<float*>(self.shared); }
unsigned position_of(const EmulatedThread& self) {
  return (self.block.x * self.grid.y + self.block.y) * kThreads + self.thread.x;
}

std::vector<float> run(Body body, kir::LaunchShape shape = {}, uint64_t seed = 0) {
  shape.threads = kThreads;
  std::vector<float> results(product(shape.grid) * kThreads, -1);
  void* parameters[] = {static_cast<void*>(&body), results.data()};
  const EmulatedKernel kernel = [](const EmulatedThread* self, void** given) {
    const float result = (*static_cast<Body*>(given[0]))(*self);
    static_cast<float*>(given[1])[position_of(*self)] = result;
  };
  run_grid(kernel, shape, kThreads * sizeof(float), parameters, seed);
  return results;
}

bool all_are(const std::vector<float>& results, float expected) {
  return std::ranges::count(results, expected) == std::ssize(results);
}

TEST(every_thread_of_the_grid_runs) {
  const auto results = run([](const EmulatedThread& self) { return float(position_of(self)); }, {.grid = {3, 2, 1}});
  for (size_t i = 0; i < results.size(); ++i) CHECK_EQ(results[i], static_cast<float>(i));
}

TEST(shuffles_stay_within_a_warp) {
  const auto results = run([](const EmulatedThread& self) {
    unsigned total = self.thread.x;
    for (int mask = 16; mask > 0; mask /= 2) total += self.shuffle(total, mask);
    return static_cast<float>(total);
  });
  for (int i = 0; i < kThreads; ++i) CHECK_EQ(results[i], i < 32 ? 496.0F : 1520.0F);
}

/// It would pass with no barrier if threads ran in order.
template <bool kHasBarrier>
float read_from_first_thread(const EmulatedThread& self) {
  if (self.thread.x == 0) shared_of(self)[0] = 7;
  if (kHasBarrier) self.block_sync();
  return shared_of(self)[0];
}

TEST(a_missing_barrier_shows) {
  int exposed = 0;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    CHECK(all_are(run(read_from_first_thread<true>, {}, seed), 7));
    exposed += all_are(run(read_from_first_thread<false>, {}, seed), 7) ? 0 : 1;
  }
  CHECK(exposed >= 15);
}

TEST(a_divergent_barrier_is_reported_and_the_next_launch_works) {
  const Body divergent = [](const EmulatedThread& self) {
    if (self.thread.x < 40) self.block_sync();
    return 0.0F;
  };
  CHECK_ERROR(run(divergent), "a barrier or shuffle that others never reach");
  CHECK(all_are(run(read_from_first_thread<true>), 7));
}

TEST(each_block_finds_its_shared_memory_poisoned) {
  const Body read_then_write = [](const EmulatedThread& self) {
    return std::exchange(shared_of(self)[self.thread.x], 1.0F);
  };
  for (const float found : run(read_then_write, {.grid = {3, 1, 1}})) CHECK(std::isnan(found));
}

void cluster_sync(const EmulatedThread& self) {
  self.cluster_arrive();
  self.cluster_wait();
}

TEST(the_blocks_of_a_cluster_see_each_others_shared_memory) {
  const Body exchange = [](const EmulatedThread& self) {
    shared_of(self)[self.thread.x] = static_cast<float>(position_of(self));
    cluster_sync(self);
    const float seen = reinterpret_cast<float*>(self.peer_shared(self.block.y == 0 ? 1 : 0))[self.thread.x];
    cluster_sync(self);
    return seen;
  };
  const auto results = run(exchange, {.grid = {3, 2, 1}, .cluster = 2});
  for (size_t i = 0; i < results.size(); ++i) CHECK_EQ(results[i], static_cast<float>(i ^ kThreads));
  CHECK_ERROR(run(exchange), "launched without one");
}

TEST(touching_a_block_before_meeting_it_is_reported) {
  const Body early = [](const EmulatedThread& self) { return *reinterpret_cast<float*>(self.peer_shared(0)); };
  CHECK_ERROR(run(early, {.grid = {1, 2, 1}, .cluster = 2}), "may not have started");
}

TEST(a_misaligned_vector_is_reported) {
  const kir::PrintedKernel printed{.name = "fetch", .text = R"(
extern "C" __global__ void fetch(const float* from) {
  unsigned words[4];
  load_words<4>(from, words);
})"};
  testing::FloatHost host;
  const auto kernel = device().kernels_for(std::array{&printed}, host)[0];
  alignas(16) const float memory[8] = {};
  const auto fetch = [&](const float* from) {
    void* parameter = static_cast<void*>(&from);
    kernel->launch({.threads = 32}, 0, &parameter, {});
  };
  fetch(memory + 4);
  CHECK_ERROR(fetch(memory + 2), "a vector access is misaligned");
}

}  // namespace
}  // namespace nvfuser::emulator
