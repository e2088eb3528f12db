#include "graph/overlap.h"

#include <map>

#include "index/index.h"

namespace nvfuser {
namespace {

constexpr int64_t kMostTries = 1 << 16;

/// Can whole steps, each taken a number of times within its range, add up to some distance?
class StepSearch {
 public:
  void add(int64_t step, int64_t least, int64_t most) {
    if (step == 0) return;
    counts_[step].min += least;
    counts_[step].max += most;
  }

  bool reaches(int64_t distance) { return reaches(counts_.begin(), distance); }

 private:
  using Counts = std::map<int64_t, Range, std::greater<>>;

  bool reaches(Counts::const_iterator next, int64_t distance) {
    if (next == counts_.end()) return distance == 0;
    const auto& [step, count] = *next++;
    Range rest;
    for (auto smaller = next; smaller != counts_.end(); ++smaller) {
      rest.min += smaller->first * smaller->second.min;
      rest.max += smaller->first * smaller->second.max;
    }
    const auto floor_div = [](int64_t a, int64_t b) { return (a - floor_mod(a, b)) / b; };
    const int64_t last = std::min<int64_t>(count.max, floor_div(distance - rest.min, step));
    for (int64_t taken = std::max<int64_t>(count.min, -floor_div(rest.max - distance, step)); taken <= last; ++taken) {
      if (++tries_ > kMostTries || reaches(next, distance - taken * step)) return true;
    }
    return false;
  }

  Counts counts_;
  int64_t tries_ = 0;
};

int64_t address_of(const Argument& tensor) { return reinterpret_cast<int64_t>(tensor.data); }

}  // namespace

Footprint::Footprint(const Argument& tensor) : device(tensor.device) {
  if (!tensor.has_address || product(tensor.sizes) == 0) return;
  int64_t last = 0;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  begin = address_of(tensor);
  end = begin + (last + 1) * dataTypeSize(tensor.dtype);
}

std::vector<std::pair<size_t, size_t>> pairs_that_meet(std::span<const Argument> tensors) {
  std::vector<std::pair<Footprint, size_t>> sorted;
  sorted.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) sorted.emplace_back(Footprint(tensors[i]), i);
  std::ranges::sort(sorted, {}, [](const auto& entry) { return entry.first.begin; });
  std::vector<std::pair<size_t, size_t>> pairs;
  for (auto first = sorted.begin(); first != sorted.end(); ++first) {
    for (auto later = first + 1; later != sorted.end() && later->first.begin < first->first.end; ++later) {
      if (first->first.meets(later->first))
        pairs.insert(pairs.end(), {{first->second, later->second}, {later->second, first->second}});
    }
  }
  std::ranges::sort(pairs);
  return pairs;
}

bool shares_elements(const Argument& a, const Argument& b) {
  if (!Footprint(a).meets(Footprint(b))) return false;
  const int64_t a_bytes = dataTypeSize(a.dtype);
  const int64_t b_bytes = dataTypeSize(b.dtype);
  StepSearch search;
  for (size_t axis = 0; axis < a.sizes.size(); ++axis) search.add(a.strides[axis] * a_bytes, 0, a.sizes[axis] - 1);
  for (size_t axis = 0; axis < b.sizes.size(); ++axis) search.add(b.strides[axis] * b_bytes, 1 - b.sizes[axis], 0);
  search.add(1, 1 - b_bytes, a_bytes - 1);
  return search.reaches(address_of(b) - address_of(a));
}

bool overlaps_itself(const Argument& tensor) {
  if (product(tensor.sizes) == 0) return false;
  // Two elements that coincide differ first on some axis.
  for (size_t first = 0; first < tensor.sizes.size(); ++first) {
    if (tensor.sizes[first] == 1) continue;
    StepSearch search;
    search.add(tensor.strides[first], 1, tensor.sizes[first] - 1);
    for (size_t axis = first + 1; axis < tensor.sizes.size(); ++axis) {
      search.add(tensor.strides[axis], 1 - tensor.sizes[axis], tensor.sizes[axis] - 1);
    }
    if (search.reaches(0)) return true;
  }
  return false;
}

}  // namespace nvfuser
