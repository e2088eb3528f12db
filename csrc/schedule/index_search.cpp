#include "schedule/index_search.h"

#include <algorithm>

namespace nvfuser {

int64_t count_points(const Counters& counters) {
  int64_t count = 1;
  for (const Counter& counter : counters)
    count = std::min(count * std::min(counter.extent, kMostPoints + 1), kMostPoints + 1);
  return count;
}

bool mentions_only(const Index& index, const Counters& counters) {
  bool only = true;
  index.for_each_symbol(
      [&](const Atom& atom) { only &= std::ranges::count(counters, atom.symbol, &Counter::symbol) != 0; });
  return only;
}

SeparatedTerms separate_terms(const Index& index, const Counters& counters) {
  SeparatedTerms parts{index.constant(), 0};
  for (const Term& term : index.terms()) {
    const Index part(term);
    const bool varies = std::ranges::any_of(counters, [&](const Counter& each) { return part.mentions(each.symbol); });
    (varies ? parts.with : parts.without) += part;
  }
  return parts;
}

bool holds_everywhere(const Counters& counters, const std::function<bool(const Evaluator&)>& claim) {
  std::vector<int64_t> values(counters.size());
  const std::function<int64_t(const Atom&)> value_of_symbol = [&](const Atom& atom) {
    return values.at(std::ranges::find(counters, atom.symbol, &Counter::symbol) - counters.begin());
  };
  const Evaluator value_of = [&](const Index& index) { return index.evaluate(value_of_symbol); };
  while (claim(value_of)) {
    size_t i = 0;
    for (; i < values.size() && ++values[i] == counters[i].extent; ++i) values[i] = 0;
    if (i == values.size()) return true;
  }
  return false;
}

}  // namespace nvfuser
