// The simplifier for division and remainder. Each rule may assume that the dividend is not negative,
// and must not itself divide anything that can be.

#include <algorithm>

#include "index/index.h"
#include "support/require.h"

namespace nvfuser {
namespace {

Traced step_of(const Term& term) { return magnitude(term.scale.value) * term.atom->multiple; }

Number remainder_of(Number a, Number b) {
  const Traced value = floor_mod(a.value, b.value);
  return a.is_dynamic || b.is_dynamic ? Number::dynamic(value) : Number(value);
}

/// `x == quotient * divisor + rest`, with every term whose scale allows it in the quotient.
struct Division {
  Index quotient;
  Index rest;
};

Division divide_terms(const Index& x, Number divisor) {
  const Number left_over = remainder_of(x.constant(), divisor);
  Division result{(x.constant() + left_over * -1) / divisor, left_over};
  for (const Term& term : x.terms()) {
    if (term.scale.value % divisor.value == 0) {
      result.quotient += Index(Term{term.atom, term.scale / divisor});
    } else {
      result.rest += Index(term);
    }
  }
  return result;
}

Index without_multiples_of(const Index& x, Number period) {
  Index rest = remainder_of(x.constant(), period);
  for (const Term& term : x.terms()) {
    if (step_of(term) % period.value != 0) rest += Index(term);
  }
  return rest;
}

Number common_scale(const Index& x, Number with) {
  Traced common = gcd(with.value, x.constant().value);
  for (const Term& term : x.terms()) common = gcd(common, term.scale.value);
  return with.is_dynamic ? Number::dynamic(common) : Number(common);
}

const Atom* lone_digit(const Index& x) {
  const bool is_lone = x.terms().size() == 1 && x.constant() == 0 && x.terms()[0].scale == 1;
  const Atom* atom = is_lone ? x.terms()[0].atom.get() : nullptr;
  return atom && !atom->is_symbol() && !atom->is_xor() ? atom : nullptr;
}

Index irreducible_digit(const Index& x, Number divisor, Number modulus) {
  Atom atom{.of = x, .divisor = divisor, .modulus = modulus};
  const Range dividend = x.range();
  atom.range = {larger(dividend.min, 0) / divisor.value, larger(dividend.max, 0) / divisor.value};
  atom.multiple = x.multiple() % divisor.value == 0 ? x.multiple() / divisor.value : Traced(1);
  if (modulus != 0) {
    atom.multiple = gcd(atom.multiple, modulus.value);
    atom.range = {0, modulus.value - atom.multiple};
  }
  return Index(Term{std::make_shared<const Atom>(std::move(atom)), 1});
}

}  // namespace

HighAndLow separate_low_part(const Index& x, Traced step) {
  if (x.terms().size() < 2) return {x, 0};
  std::vector<Term> by_step(x.terms().begin(), x.terms().end());
  std::ranges::stable_sort(by_step, std::less(), step_of);
  for (size_t count = by_step.size(); count-- > 1;) {
    Traced grain = step;
    for (size_t i = count; i < by_step.size(); ++i) grain = gcd(grain, step_of(by_step[i]));
    if (grain <= 1) continue;
    Index low = remainder_of(x.constant(), grain);
    for (size_t i = 0; i < count; ++i) low += Index(by_step[i]);
    if (const Range range = low.range(); range.min >= 0 && range.max < grain) return {x - low, low};
  }
  return {x, 0};
}

Index digit(Index x, Number divisor, Number modulus) {
  NVF_ENSURE(divisor.value > 0 && modulus.value >= 0);
  if (modulus == 1) return 0;
  if (x.is_constant()) {
    const Number quotient = x.constant() / divisor;
    return modulus == 0 ? quotient : remainder_of(quotient, modulus);
  }
  if (modulus != 0) {
    // (k d m + r) / d % m  ->  r / d % m
    if (Index rest = without_multiples_of(x, divisor * modulus); rest != x && rest.range().min >= 0) {
      return digit(rest, divisor, modulus);
    }
    // x / d % m  ->  x / d, if that is below m
    if (x.range().max / divisor.value < modulus.value) modulus = 0;
  }
  if (divisor == 1 && modulus == 0) return x;

  // (a + c) / d  ->  a / d, and (a + c) % m  ->  a % m + c, where c numbers an element of an aligned vector at a
  if (const Number constant = x.constant(); !constant.is_dynamic && constant != 0) {
    const Traced grain = gcd((x - constant).multiple(), (divisor != 1 ? divisor : modulus).value);
    if (const Traced low = floor_mod(constant.value, grain); low != 0)
      return digit(x - low, divisor, modulus) + (divisor != 1 ? Traced() : low);
  }

  if (divisor != 1) {
    if (const auto [min, max] = x.range(); larger(min, 0) / divisor.value >= max / divisor.value) {
      return digit(Number::dynamic(larger(max, 0)), divisor, modulus);
    }
    // (high + low) / d  ->  high / d
    if (auto [high, low] = separate_low_part(x, divisor.value); !low.is_constant())
      return digit(high, divisor, modulus);
    // (q d + r) / d  ->  q + r / d
    if (auto [quotient, rest] = divide_terms(x, divisor); !quotient.is_constant() && rest.range().min >= 0) {
      if (rest.range().max < divisor.value) return digit(quotient, 1, modulus);
      if (modulus == 0) return quotient + rest / divisor;
    }
    // (a + r) / d  ->  a / d + r / d, for a symbol a that d divides
    if (const Index rest = without_multiples_of(x, divisor); modulus == 0 && !rest.is_constant() && rest != x) {
      if (const Index whole = x - rest; whole.range().min >= 0 && rest.range().min >= 0 && !whole.is_constant())
        return whole / divisor + rest / divisor;
    }
    // k x / (k d)  ->  x / d
    if (const Number common = common_scale(x, divisor); common != 1) {
      return digit(divide_terms(x, common).quotient, divisor / common, modulus);
    }
  } else {
    // (high + low) % m  ->  high % m + low
    if (auto [high, low] = separate_low_part(x, modulus.value); !low.is_constant()) return high % modulus + low;
    // k x % (k m)  ->  k (x % m)
    if (const Number common = common_scale(x, modulus); common != 1) {
      return divide_terms(x, common).quotient % (modulus / common) * common;
    }
  }

  // A digit of a digit is a digit, where their boundaries line up.
  if (const Atom* inner = lone_digit(x)) {
    const Number span = modulus == 0 ? divisor : divisor * modulus;
    if (inner->modulus.value % span.value == 0) {
      return digit(inner->of, inner->divisor * divisor, modulus == 0 ? inner->modulus / divisor : modulus);
    }
  }
  return irreducible_digit(x, divisor, modulus);
}

// x / d % m + m (x / (d m) % n)  ->  x / d % (m n). This is what coalesces contiguous axes.
void Index::rejoin_digits() {
  for (const Term& low : terms_) {
    if (low.atom->modulus == 0) continue;
    for (const Term& high : terms_) {
      if (high.atom->is_symbol() || high.scale != low.scale * low.atom->modulus) continue;
      const Atom& below = *low.atom;
      const Atom& above = *high.atom;
      if (above.divisor != below.divisor * below.modulus || above.of != below.of) continue;
      const Index joined = digit(below.of, below.divisor, below.modulus * above.modulus) * low.scale;
      const auto is_joined = [a = low.atom, b = high.atom](const Term& t) { return t.atom == a || t.atom == b; };
      terms_.erase(std::remove_if(terms_.begin(), terms_.end(), is_joined), terms_.end());
      *this += joined;
      return;
    }
  }

  // Digits that were simplified apart may still cancel, once x / d % m is written x / d - m (x / (d m)).
  const auto is_digit = [](const Term& term) { return !term.atom->is_symbol(); };
  if (std::ranges::count_if(terms_, is_digit) < 2) return;
  Index expanded = constant_;
  for (const Term& term : terms_) {
    const Atom& atom = *term.atom;
    if (atom.modulus == 0) {
      expanded.add_term(term);
      continue;
    }
    expanded.add_scaled(atom.of / atom.divisor, term.scale);
    expanded.add_scaled(atom.of / (atom.divisor * atom.modulus), term.scale * atom.modulus * -1);
  }
  if (expanded.is_affine()) *this = std::move(expanded);
}

}  // namespace nvfuser
