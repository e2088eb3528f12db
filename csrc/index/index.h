#pragma once

#include <memory>
#include <string>
#include <vector>

#include "index/symbol.h"
#include "index/traced.h"
#include "support/small_vector.h"

namespace nvfuser {

/// An integer that the planner knows. A dynamic one reaches the kernel as an argument, so that the
/// kernel's text serves other sizes too; arithmetic passes the flag on and comparison ignores it.
struct Number {
  Traced value;
  bool is_dynamic = false;

  Number() = default;
  Number(int64_t literal) : value(literal) {}  // NOLINT(google-explicit-constructor)
  Number(Traced literal) : value(literal) {}   // NOLINT(google-explicit-constructor)
  static Number dynamic(Traced value) { return Number(value).with_flag(true); }

  friend bool operator==(Number a, Number b) { return a.value == b.value; }
  friend Number operator+(Number a, Number b) { return Number(a.value + b.value).with_flag(either(a, b)); }
  friend Number operator*(Number a, Number b) { return Number(a.value * b.value).with_flag(either(a, b)); }
  friend Number operator/(Number a, Number b) { return Number(a.value / b.value).with_flag(either(a, b)); }

 private:
  static bool either(Number a, Number b) { return a.is_dynamic || b.is_dynamic; }
  /// Being 0, 1 or -1 is a fact that the text may hold.
  Number with_flag(bool flag) {
    is_dynamic = flag && magnitude(value) > 1;
    return *this;
  }
};

/// Both ends are included.
struct Range {
  Traced min;
  Traced max;
};

struct Atom;

struct Term {
  std::shared_ptr<const Atom> atom;
  Number scale;
};

class Index;
/// Replacements for symbols.
using Substitution = std::vector<std::pair<Symbol, Index>>;

/// An integer expression, always simplified: a constant plus scaled atoms.
class Index {
 public:
  Index() = default;
  Index(Number constant) : constant_(constant) {}   // NOLINT(google-explicit-constructor)
  Index(int64_t constant) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  Index(Traced constant) : constant_(constant) {}   // NOLINT(google-explicit-constructor)
  explicit Index(Term term);
  /// Puts the parts of an Index together again, and simplifies nothing.
  Index(std::span<const Term> terms, Number constant);

  /// A variable within `range` that is a multiple of `multiple`. Its name is its identity.
  static Index symbol(Symbol name, Range range, Traced multiple = 1);
  /// A variable that counts from 0 up to `extent`; just 0 if that is 1.
  static Index counter(Symbol name, Traced extent);

  std::span<const Term> terms() const { return {terms_.begin(), terms_.size()}; }
  Number constant() const { return constant_; }
  bool is_constant() const { return terms_.empty(); }
  /// Whether it holds no division or remainder.
  bool is_affine() const;
  /// The symbol that is all of this expression.
  Symbol as_symbol() const;

  Range range() const;
  /// The largest number known to divide it; 0 if it is 0.
  Traced multiple() const;
  /// The scale of a symbol's own term, not counting its uses under division.
  Traced scale_of(Symbol symbol) const;
  bool mentions(Symbol symbol) const;
  void for_each_symbol(const std::function<void(const Atom&)>& visit) const;
  int64_t evaluate(const std::function<int64_t(const Atom&)>& value_of_symbol) const;
  /// Replaces all the symbols at once.
  Index substitute(const Substitution& replacements) const;

  size_t hash() const;
  std::string to_string() const;

  Index& operator+=(const Index& other);
  friend Index operator+(Index a, const Index& b) { return a += b; }
  friend Index operator-(Index a, const Index& b) { return a += b * -1; }
  friend Index operator*(Index a, Number factor) { return a.scale_by(factor); }
  friend bool operator==(const Index& a, const Index& b);

 private:
  Index& scale_by(Number factor);
  void add_term(const Term& term);
  void add_scaled(const Index& part, Number scale);
  void rejoin_digits();

  /// They are in order of first appearance, so that text does not depend on sizes. Planning makes thousands of indices,
  /// and most have no more than two terms.
  SmallVector<Term, 2> terms_;
  Number constant_;
};

/// A symbol; or a digit of another expression, `(of / divisor) % modulus`, where a modulus of 0 means none; or, in a
/// swizzled schedule alone, `of ^ flipped`.
struct Atom {
  Symbol symbol;
  Index of;
  Index flipped;
  Number divisor = 1;
  Number modulus = 0;
  Range range;
  Traced multiple = 1;

  bool is_symbol() const { return !symbol.is_empty(); }
  bool is_xor() const { return !flipped.is_constant() || flipped.constant() != 0; }
  friend bool operator==(const Atom& a, const Atom& b);
};

/// `(x / divisor) % modulus`. Wherever `x` is negative the result is unspecified.
Index digit(Index x, Number divisor, Number modulus);
inline Index operator/(const Index& x, Number divisor) { return digit(x, divisor, 0); }
inline Index operator%(const Index& x, Number modulus) { return digit(x, 1, modulus); }

/// The operands must lie from 0 up to `extent`, which is a power of two.
Index bitwise_xor(const Index& a, const Index& b, int64_t extent);

/// `x == high + low`, where for some factor g of the step, g divides `high` and `0 <= low < g`.
/// So `low`, which leaves `high` at least one term, never carries `x` across a multiple of the step.
struct HighAndLow {
  Index high;
  Index low;
};
HighAndLow separate_low_part(const Index& x, Traced step);

/// The sum of `coordinates[i] * strides[i]`, with dynamic strides.
Index offset_of(std::span<const Index> coordinates, std::span<const int64_t> strides);
/// The coordinates of row-major position `flat` in a shape of dynamic extents.
std::vector<Index> unflatten(const Index& flat, std::span<const int64_t> extents);
std::vector<Index> substitute(std::span<const Index> indices, const Substitution& replacements);

}  // namespace nvfuser
