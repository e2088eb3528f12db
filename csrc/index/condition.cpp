#include "index/condition.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace nvfuser {
namespace {

Bound impossible() { return {0, 0, true}; }

}  // namespace

Condition Condition::always_tested(const Bound& bound) {
  // The elements of an aligned vector all pass or all fail, so the test need not mention them.
  Index high = separate_low_part(bound.index, magnitude(bound.limit.value)).high;
  if (const Number constant = high.constant(); !constant.is_dynamic && !high.is_constant()) {
    const Traced grain = gcd((high - constant).multiple(), bound.limit.value);
    high += -floor_mod(constant.value, grain);
  }
  Condition condition;
  condition.bounds_.push_back({high, bound.limit, bound.is_upper});
  return condition;
}

Condition Condition::of_bounds(std::vector<Bound> bounds) {
  Condition condition;
  condition.bounds_ = std::move(bounds);
  return condition;
}

Condition Condition::decided(const Bound& bound) {
  const Range range = bound.index.range();
  const bool all_below = range.max < bound.limit.value;
  if (!all_below && range.min < bound.limit.value) return always_tested(bound);
  Condition condition;
  if (all_below != bound.is_upper) condition.bounds_.push_back(impossible());
  return condition;
}

bool Condition::is_false() const { return std::ranges::count(bounds_, impossible()) != 0; }

bool Condition::mentions(Symbol symbol) const {
  return std::ranges::any_of(bounds_, [&](const Bound& bound) { return bound.index.mentions(symbol); });
}

void Condition::for_each_symbol(const std::function<void(const Atom&)>& visit) const {
  for (const Bound& bound : bounds_) bound.index.for_each_symbol(visit);
}

Condition Condition::substitute(const Substitution& replacements) const {
  Condition result;
  for (const Bound& bound : bounds_)
    result &= decided({bound.index.substitute(replacements), bound.limit, bound.is_upper});
  return result;
}

size_t Condition::hash() const {
  size_t seed = 0;
  for (const Bound& bound : bounds_) seed = hash_combine(seed, hash_combine(bound.index.hash(), bound.limit.value));
  return seed;
}

Condition& Condition::operator&=(const Condition& other) {
  for (const Bound& bound : other.bounds_) {
    if (std::ranges::count(bounds_, bound) == 0) bounds_.push_back(bound);
  }
  return *this;
}

}  // namespace nvfuser
