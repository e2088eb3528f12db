#pragma once

#include "index/index.h"

namespace nvfuser {

/// `index < limit`, or `index >= limit`.
struct Bound {
  Index index;
  Number limit;
  bool is_upper = true;

  friend bool operator==(const Bound&, const Bound&) = default;
};

/// A conjunction of bounds; true when there are none.
class Condition {
 public:
  static Condition below(const Index& index, Number limit) { return decided({index, limit, true}); }
  static Condition at_least(const Index& index, Number limit) { return decided({index, limit, false}); }
  /// The bound is kept even where these sizes prove it, so that the kernel's text also serves sizes that do not.
  static Condition always_tested(const Bound& bound);

  /// Puts the bounds of a Condition together again, and simplifies nothing.
  static Condition of_bounds(std::vector<Bound> bounds);

  const std::vector<Bound>& bounds() const { return bounds_; }
  bool is_true() const { return bounds_.empty(); }
  bool is_false() const;
  bool mentions(Symbol symbol) const;
  void for_each_symbol(const std::function<void(const Atom&)>& visit) const;
  /// Drops the bounds that the replacements prove.
  Condition substitute(const Substitution& replacements) const;
  size_t hash() const;

  Condition& operator&=(const Condition& other);
  friend Condition operator&(Condition a, const Condition& b) { return a &= b; }
  friend bool operator==(const Condition&, const Condition&) = default;

 private:
  static Condition decided(const Bound& bound);

  std::vector<Bound> bounds_;
};

}  // namespace nvfuser
