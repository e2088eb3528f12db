#pragma once

#include <map>
#include <mutex>
#include <set>

#include "compiler/lowering_cache.h"
#include "graph/bind.h"

namespace nvfuser {

/// What an executor has learnt from compiling for earlier signatures. It saves time, and changes no bit of any result.
/// Threads may share it.
class History {
 public:
  /// The fusion must outlive it, and never change.
  explicit History(const Fusion& fusion) : order(fusion) {}

  const BindingOrder order;
  LoweringCache lowerings;

  /// Notes that the segment at this position has rows of this length, and would get this kernel. Returns whether a
  /// general kernel should stand in: the segment's lengths have been seen to vary, and the kernel would be a new one.
  bool prefers_general(size_t segment, int64_t length, const std::string& text);
  void forget_lengths();

 private:
  struct Lengths {
    /// It stops growing once they vary.
    std::set<int64_t> seen;
    bool vary = false;
  };

  std::mutex mutex_;
  std::map<size_t, Lengths> lengths_;
  /// These are hashes of the kernels for which no general one stood in.
  std::set<size_t> texts_;
};

}  // namespace nvfuser
