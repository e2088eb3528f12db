#pragma once

#include <span>
#include <vector>

#include "driver/cuda_graphs.h"

namespace nvfuser {

/// The CUDA graphs of one sequence of launches, by the addresses that they hold.
///
/// A caching allocator gives a steady loop the same addresses in every iteration, or in every second. So a graph can
/// be replayed on ordinary tensors, with no memory of its own.
class GraphCache {
 public:
  using Addresses = std::span<char* const>;

  /// Returns null if there is none. Each call counts towards further captures.
  const GraphLauncher* find(Addresses addresses);
  /// Whether these addresses, which have no graph, have come lately. A capture costs several direct runs, so addresses
  /// that keep moving get only a few.
  bool is_worth_capturing(Addresses addresses);
  void insert(Addresses addresses, GraphLauncher graph);

 private:
  static constexpr size_t kGraphsKept = 4;
  static constexpr size_t kMissesKept = 4;
  static constexpr int kCallsPerCapture = 64;
  static constexpr int kMostCredit = 6 * kCallsPerCapture;

  /// The most recently used comes first.
  std::vector<std::pair<std::vector<char*>, GraphLauncher>> graphs_;
  /// These are hashes.
  std::vector<size_t> misses_;
  int credit_ = kMostCredit;
};

}  // namespace nvfuser
