#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace nvfuser {

/// Every free decision about a kernel of attention. The planner makes those that are left as 0 or absent.
struct AttentionChoices {
  /// Warps multiply by `mma.sync`. That takes up to 8 queries, 8 lanes, and 4 or 8 keys in flight.
  std::optional<bool> uses_tensor_cores;
  /// A block serves this many of the queries that share a head of keys and values.
  int64_t queries = 0;
  /// This many neighbouring threads share a key. It is a power of two, up to a warp.
  int64_t lanes = 0;
  /// A thread has loads for this many keys, and for their values, in flight.
  int64_t keys_in_flight = 0;
  int64_t threads = 0;
  /// This many blocks share the keys of a head. They are a cluster if they can be, and otherwise leave their results in
  /// memory for a second launch.
  int64_t blocks = 0;
  /// This many blocks must fit on an SM together, which caps their registers.
  int64_t blocks_per_sm = 0;
  /// A block asks L2 for its first keys and values before it knows whether they are masked.
  std::optional<bool> prefetches;

  bool operator==(const AttentionChoices&) const = default;
  std::string name() const;
};

}  // namespace nvfuser
