#pragma once

#include <cstdint>

namespace nvfuser {

/// What passes, the reference evaluator and validation need to know of an op. A row of a table has a set of these.
enum class Trait : uint32_t {
  None = 0,
  /// Each element of the result is an element of an operand.
  Moves = 1U << 0U,
  /// Strides and an offset can usually do its work, so its result may share the first operand's memory.
  View = 1U << 1U,
  /// Its second operand holds positions in its first.
  Indexed = 1U << 2U,
  /// Each element of the result is an operand's element, that negated, or zero.
  Picks = 1U << 3U,
  /// It does other arithmetic, but never has to round.
  Exact = 1U << 4U,
  /// Swapping its operands changes no bit of the result.
  Commutative = 1U << 5U,
  /// It can turn an error in the last bit into a large one, as floor(6 / 3) would.
  Discontinuous = 1U << 6U,
  /// It passes its operands' absolute errors on, no larger. So does any op that moves or picks.
  PassesError = 1U << 7U,
  /// It turns an operand's absolute error into a relative one.
  RelativeError = 1U << 8U,
  /// A reduction whose error grows with its length. It widens Bool and integers, and takes a `dtype`.
  Accumulates = 1U << 9U,
  /// A reduction whose terms can cancel.
  Sums = 1U << 10U,
  /// It draws random numbers.
  Random = 1U << 11U,
  /// For floats it takes tens of instructions. So does any op whose result is `Result::Floating`.
  MediumCode = 1U << 12U,
  /// For floats it takes hundreds of instructions.
  LongCode = 1U << 13U,
  /// Its `hardware_cuda` has so few good bits that only a narrow result hides the error.
  CoarseInHardware = 1U << 14U,
  /// Computing it in Float would give a narrow float the wrong result, so it refuses those.
  RefusesNarrow = 1U << 15U,
  /// Its users run in a later kernel.
  EndsKernel = 1U << 16U,
  /// Nearly every kernel has it, so it says little in a kernel's name.
  Commonplace = 1U << 17U,
  /// A reduction of a few neighbours, which one thread makes within its vector.
  WithinVector = 1U << 18U,
  /// It ends a step of a binary search. Its operands share the earlier steps, so those are not counted for each.
  EndsSearchStep = 1U << 19U,
  /// For floats its exact form branches at each element, so a thread cannot overlap its elements' instructions.
  Branches = 1U << 20U,
};

constexpr Trait operator|(Trait a, Trait b) {
  return static_cast<Trait>(static_cast<uint32_t>(a) | static_cast<uint32_t>(b));
}

constexpr bool has_any(Trait set, Trait wanted) {
  return (static_cast<uint32_t>(set) & static_cast<uint32_t>(wanted)) != 0;
}

}  // namespace nvfuser
