#pragma once

#include <array>
#include <bit>
#include <string>
#include <string_view>

#include "support/arithmetic.h"
#include "support/require.h"

namespace nvfuser {

/// The name of a variable in an index expression. It is two words, so copying and comparing it cost almost nothing.
class Symbol {
 public:
  constexpr Symbol() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Symbol(std::string_view name) : size_(static_cast<uint8_t>(name.size())) {
    NVF_ENSURE(name.size() <= text_.size());
    for (size_t i = 0; i < name.size(); ++i) text_[i] = name[i];
  }
  constexpr Symbol(const char* name) : Symbol(std::string_view(name)) {}
  Symbol(const std::string& name) : Symbol(std::string_view(name)) {}
  // NOLINTEND(google-explicit-constructor)

  /// The coordinate along an axis, in the space that `prefix` stands for.
  static Symbol coordinate(size_t axis, char prefix = 'd');

  std::string_view name() const { return {text_.data(), size_}; }
  bool is_empty() const { return size_ == 0; }
  /// The axis, if it is a coordinate in this space.
  std::optional<size_t> axis_in(char prefix) const {
    return axis_ >= 0 && text_[0] == prefix ? std::optional<size_t>(axis_) : std::nullopt;
  }
  size_t hash() const { return hash_combine(words()[0], words()[1]); }

  friend bool operator==(Symbol a, Symbol b) {
    return ((a.words()[0] ^ b.words()[0]) | (a.words()[1] ^ b.words()[1])) == 0;
  }
  friend bool operator<(Symbol a, Symbol b) { return a.words() < b.words(); }
  friend std::string format_as(Symbol symbol) { return std::string(symbol.name()); }

 private:
  std::array<uint64_t, 2> words() const { return std::bit_cast<std::array<uint64_t, 2>>(*this); }

  std::array<char, 13> text_{};
  uint8_t size_ = 0;
  int16_t axis_ = -1;
};

}  // namespace nvfuser
