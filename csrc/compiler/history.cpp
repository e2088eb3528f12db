#include "compiler/history.h"

#include <algorithm>

#include "target/thresholds.h"

namespace nvfuser {

bool History::prefers_general(size_t segment, int64_t length, const std::string& text) {
  const size_t hash = std::hash<std::string>()(text);
  const std::scoped_lock lock(mutex_);
  auto& [seen, vary] = lengths_[segment];
  if (!vary) {
    seen.insert(length);
    const auto is_uneven = [](int64_t each) { return each % fitted::kRoundWidth != 0; };
    vary = std::ssize(seen) > fitted::kMostFixedWidths || std::ranges::count_if(seen, is_uneven) > 1;
  }
  if (vary) return !texts_.contains(hash);
  texts_.insert(hash);
  return false;
}

void History::forget_lengths() {
  const std::scoped_lock lock(mutex_);
  lengths_.clear();
}

}  // namespace nvfuser
