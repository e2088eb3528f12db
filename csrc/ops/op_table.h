#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/type.h"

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

struct ElementwiseOp {
  std::string_view name;
  int arity;
  Result result;
  std::string_view accepted_kinds;
  std::string_view cuda;
  std::string_view integer_cuda;
  std::string_view description;
  std::string_view torch_formula;

  bool accepts(TypeKind kind) const;
  /// The CUDA expression for operands of this kind, with {0}, {1} and {2} in their places.
  std::string cuda_for(TypeKind kind) const;
};

/// Each user op has a twin of this prefix, which is a call instead of inline code.
constexpr std::string_view kOutlined = "outlined_";

/// The ops that users call.
std::span<const ElementwiseOp> elementwise_ops();
/// Finds one of those, or one that only passes introduce: such as `fma`. Null if there is none.
const ElementwiseOp* find_op(std::string_view name);
const ElementwiseOp& op_named(std::string_view name);

/// The op that combines two partial results of the reduction sum, prod, max or min, or of a scan such as cumsum.
const ElementwiseOp& combiner_of(std::string_view reduction);
/// The value that `combiner` leaves its other operand unchanged with.
PolymorphicValue identity_of(const ElementwiseOp& combiner, DataType dtype);

}  // namespace nvfuser
