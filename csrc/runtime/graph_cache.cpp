#include "runtime/graph_cache.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace nvfuser {

const GraphLauncher* GraphCache::find(Addresses addresses) {
  credit_ = std::min(credit_ + 1, kMostCredit);
  const auto found =
      std::ranges::find_if(graphs_, [&](const auto& entry) { return std::ranges::equal(entry.first, addresses); });
  if (found == graphs_.end()) return nullptr;
  std::rotate(graphs_.begin(), found, found + 1);
  return &graphs_.front().second;
}

bool GraphCache::is_worth_capturing(Addresses addresses) {
  size_t hash = 0;
  for (const char* address : addresses) hash = hash_combine(hash, reinterpret_cast<size_t>(address));
  if (std::ranges::count(misses_, hash) == 0) {
    if (misses_.size() == kMissesKept) misses_.erase(misses_.begin());
    misses_.push_back(hash);
    return false;
  }
  if (credit_ < kCallsPerCapture) return false;
  credit_ -= kCallsPerCapture;
  return true;
}

void GraphCache::insert(Addresses addresses, GraphLauncher graph) {
  if (graphs_.size() == kGraphsKept) graphs_.pop_back();
  graphs_.emplace(graphs_.begin(), std::vector(addresses.begin(), addresses.end()), std::move(graph));
}

}  // namespace nvfuser
