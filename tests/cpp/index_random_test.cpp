// Builds random expressions twice, through the simplifier and as plain arithmetic, and compares them at random points.

#include <array>
#include <optional>
#include <random>

#include "harness.h"
#include "index/condition.h"

namespace nvfuser::testing {
namespace {

constexpr int kSeeds = 20000;
constexpr int kPoints = 12;
constexpr int kSymbols = 4;

/// The values of the symbols a, b, c and d.
using Point = std::array<int64_t, kSymbols>;
/// Nothing where a dividend is negative: there the simplifier promises nothing.
using Exact = std::optional<int64_t>;

struct Expression {
  Index simplified;
  std::function<Exact(const Point&)> exact;
  /// As it was before simplifying.
  std::string text;
};

int64_t value_at(const Index& index, const Point& point) {
  return index.evaluate([&](const Atom& atom) { return point[atom.symbol.name()[0] - 'a']; });
}

bool holds_at(const Condition& condition, const Point& point) {
  for (const Bound& bound : condition.bounds()) {
    if ((value_at(bound.index, point) < bound.limit.value) != bound.is_upper) return false;
  }
  return true;
}

Expression plus_scaled(const Expression& a, const Expression& b, Number scale) {
  return {a.simplified + b.simplified * scale,
          [x = a.exact, y = b.exact, scale](const Point& point) -> Exact {
            const Exact first = x(point);
            const Exact second = y(point);
            return first && second ? Exact(*first + *second * scale.value) : std::nullopt;
          },
          "(" + a.text + " + " + b.text + " * " + shown(scale.value) + ")"};
}

Expression constant(int64_t value) {
  return {value, [value](const Point&) { return Exact(value); }, shown(value)};
}

Expression digit_of(const Expression& x, Number divisor, Number modulus) {
  return {digit(x.simplified, divisor, modulus),
          [of = x.exact, divisor, modulus](const Point& point) -> Exact {
            const Exact dividend = of(point);
            if (!dividend || *dividend < 0) return std::nullopt;
            return modulus == 0 ? *dividend / divisor.value : *dividend / divisor.value % modulus.value;
          },
          "digit(" + x.text + ", " + shown(divisor.value) + ", " + shown(modulus.value) + ")"};
}

std::string name_of(int symbol) { return {static_cast<char>('a' + symbol)}; }

Expression substituted(const Expression& x, int symbol, const Expression& replacement) {
  return {x.simplified.substitute({{name_of(symbol), replacement.simplified}}),
          [whole = x.exact, part = replacement.exact, symbol](Point point) -> Exact {
            const Exact value = part(point);
            if (!value) return std::nullopt;
            point[symbol] = *value;
            return whole(point);
          },
          x.text + "[" + name_of(symbol) + " := " + replacement.text + "]"};
}

class Generator {
 public:
  explicit Generator(int seed) : random_(seed) {
    for (Symbol& symbol : symbols_) {
      symbol.multiple = one_in(3) ? int64_t{factor().value} : 1;
      symbol.first = one_in(4) ? between(-3, 3) * symbol.multiple : 0;
      symbol.count = one_in(3) ? between(2, 200) : int64_t{factor().value};
    }
  }

  int64_t between(int64_t min, int64_t max) { return min + static_cast<int64_t>(random_() % (max - min + 1)); }
  bool one_in(int64_t chances) { return between(1, chances) == 1; }
  int any_symbol() { return static_cast<int>(between(0, kSymbols - 1)); }

  /// Most rules need common factors, which uniform numbers would seldom have.
  Number factor() {
    constexpr std::array<int64_t, 16> kFactors = {1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 6, 8, 12, 16, 24};
    const int64_t value = kFactors[between(0, kFactors.size() - 1)];
    return one_in(2) ? Number::dynamic(value) : Number(value);
  }

  Expression expression(int depth) {
    if (depth == 0) return one_in(6) ? constant(between(-8, 40)) : symbol(any_symbol());
    const Expression x = expression(depth - 1);
    const Number first = factor();
    const Number second = factor();
    switch (between(0, 6)) {
      case 0:
        return digit_of(x, first, 0);
      case 1:
        return digit_of(x, one_in(2) ? first : 1, second);
      case 2: {  // neighbouring digits, which may rejoin
        const Expression high = digit_of(x, first * second, one_in(2) ? factor() : 0);
        return plus_scaled(digit_of(x, first, second), high, one_in(4) ? factor() : second);
      }
      case 3: {
        const int replaced = any_symbol();
        return substituted(x, replaced, replacement_for(replaced, depth - 1));
      }
      default: {
        const Expression y = expression(static_cast<int>(between(0, depth - 1)));
        return plus_scaled(y, x, one_in(5) ? first * -1 : first);
      }
    }
  }

  /// An expression that keeps to the symbol's range and multiple.
  Expression replacement_for(int replaced, int depth) {
    const Symbol& old = symbols_[replaced];
    return plus_scaled(constant(old.first), digit_of(expression(depth), 1, old.count), old.multiple);
  }

  /// Often at the ends of the ranges, where mistakes are.
  Point point() {
    Point values;
    for (int i = 0; const Symbol& symbol : symbols_) {
      const int64_t step = one_in(2) ? between(0, 1) * (symbol.count - 1) : between(0, symbol.count - 1);
      values[i++] = symbol.first + step * symbol.multiple;
    }
    return values;
  }

 private:
  struct Symbol {
    int64_t first;
    int64_t count;
    int64_t multiple;
  };

  Expression symbol(int number) const {
    const auto [first, count, multiple] = symbols_[number];
    return {Index::symbol(name_of(number), {first, first + (count - 1) * multiple}, multiple),
            [number](const Point& point) { return Exact(point[number]); }, name_of(number)};
  }

  std::mt19937_64 random_;
  std::array<Symbol, kSymbols> symbols_{};
};

std::string report(int seed, const Expression& x, const Point& point) {
  std::string text = "seed " + shown(seed) + ": " + x.text + " became " + shown(x.simplified) + ", at";
  for (const int64_t value : point) text += " " + shown(value);
  return text;
}

TEST(random_expressions_keep_their_values_ranges_and_multiples) {
  int compared = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Generator generator(seed);
    const Expression x = generator.expression(1 + seed % 5);
    const Range range = x.simplified.range();
    const int64_t multiple = x.simplified.multiple();
    for (int i = 0; i < kPoints; ++i) {
      const Point point = generator.point();
      const Exact value = x.exact(point);
      if (!value) continue;
      ++compared;
      CHECK_THAT(value_at(x.simplified, point) == *value, "wrong value; " + report(seed, x, point));
      CHECK_THAT(range.min <= *value && *value <= range.max, "wrong range; " + report(seed, x, point));
      CHECK_THAT((multiple == 0 ? *value : *value % multiple) == 0, "wrong multiple; " + report(seed, x, point));
    }
  }
  CHECK(compared > kSeeds * kPoints / 2);
}

TEST(random_conditions_keep_their_truth) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Generator generator(seed);
    const Expression x = generator.expression(1 + seed % 4);
    const int64_t near = x.exact(generator.point()).value_or(0);
    const int64_t limit = round_up(near, generator.factor().value);
    const bool is_upper = generator.one_in(2);
    const Condition decided = (is_upper ? Condition::below : Condition::at_least)(x.simplified, limit);
    const Condition tested = Condition::always_tested({x.simplified, limit, is_upper});

    const int symbol = generator.any_symbol();
    const Expression replacement = generator.replacement_for(symbol, 2);
    const Expression moved = substituted(x, symbol, replacement);
    const Condition both_moved = (decided & tested).substitute({{name_of(symbol), replacement.simplified}});

    for (int i = 0; i < kPoints; ++i) {
      const Point point = generator.point();
      const auto check = [&](const Condition& condition, const Expression& of) {
        const Exact value = of.exact(point);
        CHECK_THAT(!value || holds_at(condition, point) == ((*value < limit) == is_upper),
                   "wrong against " + shown(limit) + "; " + report(seed, of, point));
      };
      check(decided, x);
      check(tested, x);
      check(both_moved, moved);
    }
  }
}

}  // namespace
}  // namespace nvfuser::testing
