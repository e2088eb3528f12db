#include "index/index.h"

#include <algorithm>

#include "support/require.h"

namespace nvfuser {

Index::Index(Term term) {
  if (term.scale != 0) terms_.push_back(std::move(term));
}

Index::Index(std::span<const Term> terms, Number constant) : constant_(constant) {
  for (const Term& term : terms) terms_.push_back(term);
}

Index Index::symbol(Symbol name, Range range, Traced multiple) {
  auto atom = std::make_shared<Atom>();
  atom->symbol = name;
  atom->range = range;
  atom->multiple = multiple;
  return Index(Term{std::move(atom), 1});
}

Index Index::counter(Symbol name, Traced extent) { return extent <= 1 ? Index() : symbol(name, {0, extent - 1}); }

bool Index::is_affine() const {
  return std::ranges::all_of(terms_, [](const Term& term) { return term.atom->is_symbol(); });
}

Symbol Index::as_symbol() const {
  NVF_ENSURE(terms_.size() == 1 && terms_[0].atom->is_symbol());
  return terms_[0].atom->symbol;
}

Range Index::range() const {
  Range total{constant_.value, constant_.value};
  for (const auto& [atom, scale] : terms_) {
    const Traced at_min = atom->range.min * scale.value;
    const Traced at_max = atom->range.max * scale.value;
    total.min += smaller(at_min, at_max);
    total.max += larger(at_min, at_max);
  }
  return total;
}

Traced Index::multiple() const {
  Traced common = magnitude(constant_.value);
  for (const auto& [atom, scale] : terms_) common = gcd(common, atom->multiple * scale.value);
  return common;
}

Traced Index::scale_of(Symbol symbol) const {
  for (const auto& [atom, scale] : terms_) {
    if (atom->symbol == symbol) return scale.value;
  }
  return 0;
}

bool Index::mentions(Symbol symbol) const {
  return std::ranges::any_of(terms_, [&](const Term& term) {
    return term.atom->is_symbol() ? term.atom->symbol == symbol
                                  : term.atom->of.mentions(symbol) || term.atom->flipped.mentions(symbol);
  });
}

void Index::for_each_symbol(const std::function<void(const Atom&)>& visit) const {
  for (const Term& term : terms_) {
    if (term.atom->is_symbol()) {
      visit(*term.atom);
    } else {
      term.atom->of.for_each_symbol(visit);
      term.atom->flipped.for_each_symbol(visit);
    }
  }
}

int64_t Index::evaluate(const std::function<int64_t(const Atom&)>& value_of_symbol) const {
  int64_t total = constant_.value;
  for (const auto& [atom, scale] : terms_) {
    int64_t value = atom->is_symbol() ? value_of_symbol(*atom) : atom->of.evaluate(value_of_symbol);
    value = (value ^ atom->flipped.evaluate(value_of_symbol)) / atom->divisor.value;
    total += scale.value * (atom->modulus == 0 ? Traced(value) : value % atom->modulus.value);
  }
  return total;
}

Index Index::substitute(const Substitution& replacements) const {
  Index result = constant_;
  for (const Term& term : terms_) {
    const Atom& atom = *term.atom;
    if (atom.is_xor()) {
      const Index operand = atom.of.substitute(replacements);
      result.add_scaled(bitwise_xor(operand, atom.flipped.substitute(replacements), atom.range.max + 1), term.scale);
    } else if (!atom.is_symbol()) {
      result.add_scaled(digit(atom.of.substitute(replacements), atom.divisor, atom.modulus), term.scale);
    } else if (auto found = std::ranges::find(replacements, atom.symbol, &Substitution::value_type::first);
               found != replacements.end()) {
      result.add_scaled(found->second, term.scale);
    } else {
      result.add_term(term);
    }
  }
  result.rejoin_digits();
  return result;
}

size_t Index::hash() const {
  auto sum = static_cast<size_t>(constant_.value);  // a sum, because the order of terms means nothing
  for (const auto& [atom, scale] : terms_) {
    const size_t own = atom->is_symbol() ? atom->symbol.hash()
                                         : hash_range(atom->of.hash() + ~atom->flipped.hash() * 3,
                                                      std::array{atom->divisor.value, atom->modulus.value});
    sum += hash_combine(own, scale.value);
  }
  return sum;
}

std::string Index::to_string() const {
  std::vector<std::string> parts;
  for (const auto& [atom, scale] : terms_) {
    std::string text = atom->is_symbol() ? format_as(atom->symbol) : fmt::format("({})", atom->of.to_string());
    if (atom->is_xor()) text = fmt::format("({} ^ ({}))", text, atom->flipped.to_string());
    if (atom->divisor != 1) text += fmt::format(" / {}", atom->divisor.value);
    if (atom->modulus != 0) text += fmt::format(" % {}", atom->modulus.value);
    parts.push_back(scale == 1 ? text : fmt::format("{} * {}", text, scale.value));
  }
  if (constant_ != 0 || parts.empty()) parts.push_back(std::to_string(constant_.value));
  return fmt::format("{}", fmt::join(parts, " + "));
}

Index& Index::operator+=(const Index& other) {
  add_scaled(other, 1);
  rejoin_digits();
  return *this;
}

Index& Index::scale_by(Number factor) {
  if (factor == 0) terms_.clear();
  for (Term& term : terms_) term.scale = term.scale * factor;
  constant_ = constant_ * factor;
  return *this;
}

void Index::add_scaled(const Index& part, Number scale) {
  if (!scale.is_dynamic && scale == 1) {
    for (const Term& term : part.terms_) add_term(term);
    constant_ = constant_ + part.constant_;
    return;
  }
  for (const Term& term : part.terms_) add_term({term.atom, term.scale * scale});
  constant_ = constant_ + part.constant_ * scale;
}

void Index::add_term(const Term& term) {
  Term* const same = std::ranges::find_if(terms_, [&](const Term& own) { return *own.atom == *term.atom; });
  if (same == terms_.end()) {
    if (term.scale != 0) terms_.push_back(term);
  } else if (same->scale = same->scale + term.scale; same->scale == 0) {
    terms_.erase(same, same + 1);
  }
}

bool operator==(const Index& a, const Index& b) {
  return a.constant_ == b.constant_ &&
         std::ranges::is_permutation(
             a.terms_, b.terms_, [](const Term& x, const Term& y) { return x.scale == y.scale && *x.atom == *y.atom; });
}

bool operator==(const Atom& a, const Atom& b) {
  if (a.symbol != b.symbol) return false;
  return a.is_symbol() || &a == &b ||
         (a.divisor == b.divisor && a.modulus == b.modulus && a.of == b.of && a.flipped == b.flipped);
}

Index bitwise_xor(const Index& a, const Index& b, int64_t extent) {
  if (a == 0 || b == 0) return a + b;
  if (a.terms().size() == 1 && a == Index(Term{a.terms()[0].atom, 1}) && a.terms()[0].atom->flipped == b)
    return a.terms()[0].atom->of;
  Atom atom{.of = a, .flipped = b, .range = {0, extent - 1}};
  return Index(Term{std::make_shared<const Atom>(std::move(atom)), 1});
}

Index offset_of(std::span<const Index> coordinates, std::span<const int64_t> strides) {
  NVF_ENSURE(coordinates.size() <= strides.size());
  Index offset;
  for (size_t i = 0; i < coordinates.size(); ++i) offset += coordinates[i] * Number::dynamic(strides[i]);
  return offset;
}

std::vector<Index> unflatten(const Index& flat, std::span<const int64_t> extents) {
  std::vector<Index> coordinates(extents.size());
  const int64_t total = product(extents);
  int64_t inner = 1;
  for (size_t i = extents.size(); i-- > 0; inner *= extents[i]) {
    if (extents[i] == 1) continue;
    const bool is_outermost = inner * extents[i] == total;
    coordinates[i] = digit(flat, Number::dynamic(inner), is_outermost ? 0 : Number::dynamic(extents[i]));
  }
  return coordinates;
}

std::vector<Index> substitute(std::span<const Index> indices, const Substitution& replacements) {
  std::vector<Index> results;
  results.reserve(indices.size());
  for (const Index& index : indices) results.push_back(index.substitute(replacements));
  return results;
}

}  // namespace nvfuser
