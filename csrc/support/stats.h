#pragma once

#include <atomic>
#include <cstdint>

namespace nvfuser {

/// Counts for the whole process.
struct Stats {
  std::atomic<int64_t> kernel_launches;
  std::atomic<int64_t> library_calls;
  std::atomic<int64_t> nvrtc_compiles;
  std::atomic<int64_t> emulator_compiles;
  std::atomic<int64_t> disk_cache_hits;
  std::atomic<int64_t> tuning_trials;
  std::atomic<int64_t> kernel_unloads;
  std::atomic<int64_t> replayed_lowerings;
  std::atomic<int64_t> planned_runs;
  std::atomic<int64_t> graph_captures;
  std::atomic<int64_t> graph_launches;
};

Stats& stats();

}  // namespace nvfuser
