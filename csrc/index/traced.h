#pragma once

// Integer arithmetic that can be recorded on some sizes and replayed on others.

#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <span>
#include <vector>

#include "support/arithmetic.h"

namespace nvfuser {

/// An integer that may follow from the inputs of a Trace. Arithmetic on it is then recorded, and so is the outcome of
/// each comparison. Turning it into a plain integer records its value, so no decision can depend on it unseen. Outside
/// a recording it is just an integer. It is packed, so that a Number still fits two registers.
class [[gnu::packed, gnu::aligned(4)]] Traced {
  template <class Operation>
  static int64_t by(int64_t a, int64_t b) {
    return Operation()(a, b);
  }
  static int64_t gcd_of(int64_t a, int64_t b) { return a == 1 || b == 1 ? 1 : std::gcd(a, b); }
  static int64_t smaller_of(int64_t a, int64_t b) { return a < b ? a : b; }
  static int64_t larger_of(int64_t a, int64_t b) { return a < b ? b : a; }

 public:
  using Function = int64_t (*)(int64_t, int64_t);

  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Traced(int64_t value = 0) : value_(value) {}
  operator int64_t() const {
    if (step_ != 0) [[unlikely]]
      pin(step_);
    return value_;
  }
  // NOLINTEND(google-explicit-constructor)

  /// The function must depend on nothing but its operands.
  template <Function function>
  static Traced apply(Traced a, Traced b = 0) {
    if ((a.step_ | b.step_) != 0) [[unlikely]]
      return recorded(function, a, b);
    return function(a.value_, b.value_);
  }

  /// A value that leaves a recording, and the step that gives it in a replay. Step 0 means that it never changes.
  struct Result {
    int64_t value = 0;
    uint32_t step = 0;
  };
  /// Nothing may be decided by its value.
  Result as_result() const { return {value_, step_}; }

// Each order of a plain operand is spelt out, or the built-in operator would match as well.
#define NVF_TRACED(Type, name, function)                                                    \
  friend Type name(Traced a, Traced b) { return static_cast<Type>(apply<function>(a, b)); } \
  friend Type name(Traced a, std::integral auto b) { return name(a, Traced(b)); }           \
  friend Type name(std::integral auto a, Traced b) { return name(Traced(a), b); }

  NVF_TRACED(Traced, operator+, by<std::plus<>>)
  NVF_TRACED(Traced, operator-, by<std::minus<>>)
  NVF_TRACED(Traced, operator*, by<std::multiplies<>>)
  NVF_TRACED(Traced, operator/, by<std::divides<>>)
  NVF_TRACED(Traced, operator%, by<std::modulus<>>)
  NVF_TRACED(bool, operator==, by<std::equal_to<>>)
  NVF_TRACED(bool, operator!=, by<std::not_equal_to<>>)
  NVF_TRACED(bool, operator<, by<std::less<>>)
  NVF_TRACED(bool, operator<=, by<std::less_equal<>>)
  NVF_TRACED(bool, operator>, by<std::greater<>>)
  NVF_TRACED(bool, operator>=, by<std::greater_equal<>>)
  NVF_TRACED(Traced, ceil_div, static_cast<Function>(nvfuser::ceil_div))
  NVF_TRACED(Traced, round_up, static_cast<Function>(nvfuser::round_up))
  NVF_TRACED(Traced, floor_mod, static_cast<Function>(nvfuser::floor_mod))
  NVF_TRACED(Traced, gcd, gcd_of)
  // Unlike std::min and std::max, these do not record which operand won.
  NVF_TRACED(Traced, smaller, smaller_of)
  NVF_TRACED(Traced, larger, larger_of)
#undef NVF_TRACED

  friend Traced operator-(Traced a) { return 0 - a; }
  friend Traced magnitude(Traced a) { return larger(a, -a); }
  friend int64_t format_as(Traced a) { return a; }
  Traced& operator+=(Traced other) { return *this = *this + other; }

 private:
  friend class Trace;

  static Traced recorded(Function function, Traced a, Traced b);
  static void pin(uint32_t step);

  int64_t value_;
  uint32_t step_ = 0;
};

/// What some code computed from its inputs, and all that it decided by them.
class Trace {
 public:
  /// Runs `body` on these inputs. Nothing that it makes of them may outlive it, but for `Traced::Result`s. Recordings
  /// do not nest, and see only their own thread.
  static Trace record(std::span<const int64_t> inputs, const std::function<void(std::span<const Traced>)>& body);

  /// Returns the value of every step if the same code would decide everything alike on these inputs, and otherwise
  /// nothing.
  std::optional<std::vector<int64_t>> replay(std::span<const int64_t> inputs) const;

 private:
  friend class Traced;
  struct Recording;

  struct Step {
    /// It is null for an input.
    Traced::Function function;
    Traced::Result a;
    Traced::Result b;
    int64_t value;
    /// Something was decided by its value.
    bool is_pinned;
  };

  /// The first stands for no step, and the inputs follow.
  std::vector<Step> steps_;
  size_t input_count_ = 0;
};

}  // namespace nvfuser
