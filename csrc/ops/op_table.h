#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ir/type.h"
#include "ops/traits.h"

namespace nvfuser {

/// How the promoted type of the operands gives the type of the result.
enum class Result : uint8_t {
  Promoted,  // narrow floats become Float
  Floating,  // narrow floats, integers and Bool become Float
  Kept,      // narrow floats are computed as Float and rounded back
  KeptReal,  // as Kept, but complex gives its real type
  Boolean,   // computed as Promoted, giving Bool
  Logical,   // operands become Bool
  Complex,   // real parts give a complex number
  Moved,     // no arithmetic: even narrow floats stay as they are
  Selected,  // as Moved, after a Bool condition
};

/// It gives nothing where the host leaves the result to the kernel. A unary op gets its operand twice.
template <class T>
using HostFunction = std::optional<PolymorphicValue> (*)(T a, T b);

struct ElementwiseOp {
  std::string_view name;
  int arity;
  Result result;
  std::string_view accepted_kinds;
  std::string_view cuda;
  std::string_view integer_cuda;
  std::string_view description;
  Trait traits = Trait::None;
  /// What kernels' names and explanations call it, if not `name`.
  std::string_view shown_as;
  /// What the reference evaluator computes, unless torch's function of the same name serves. It is Python, with the
  /// operands a, b and c and the helpers of _reference/elementwise.py.
  std::string_view torch_formula;
  /// A quicker and less precise form for Float.
  std::string_view hardware_cuda;
  /// These fold constants, so they must agree with a kernel exactly, also once a Double result is rounded to Float.
  /// Bools are taken as the integers 0 and 1 unless they have a function of their own.
  HostFunction<bool> on_bools = nullptr;
  HostFunction<int64_t> on_integers = nullptr;
  HostFunction<double> on_reals = nullptr;
  /// Its last bit may differ from a kernel's, so it is used for sizes alone.
  HostFunction<double> for_sizes = nullptr;

  // The rest are derived, and no row sets them.

  /// The variant that uses `hardware_cuda`, and the one that calls its function in place of inlining it.
  const ElementwiseOp* in_hardware = nullptr;
  const ElementwiseOp* outlined = nullptr;
  /// A variant has one of these, which is the op that it was made from.
  const ElementwiseOp* approximates = nullptr;
  const ElementwiseOp* outlines = nullptr;

  bool has(Trait any) const { return has_any(traits, any); }
  bool accepts(TypeKind kind) const;
  std::string accepted_in_words() const;
  /// The CUDA expression for operands of this kind, with {0}, {1} and {2} in their places.
  std::string cuda_for(TypeKind kind) const;
};

/// The ops that users call.
std::span<const ElementwiseOp> elementwise_ops();
/// Returns those, and the ones that only builders and passes introduce, such as `fma`.
std::span<const ElementwiseOp> all_elementwise_ops();
const ElementwiseOp& op_named(std::string_view name);

}  // namespace nvfuser
