#pragma once

#include "ops/op_table.h"

namespace nvfuser {

/// The value that a combiner leaves its other operand unchanged with.
enum class Identity : uint8_t { Zero, One, Lowest, Highest };

struct ReductionOp {
  std::string_view name;
  std::string_view scan_name;
  /// The elementwise op that combines two partial results, in any order.
  std::string_view combiner_name;
  Identity identity = Identity::Zero;
  /// It starts the descriptions of the reduction and of the scan.
  std::string_view noun;
  /// What the reference evaluator computes: Python in `x` and `axes`, or `axis`, with the helpers of
  /// _reference/reductions.py.
  std::string_view torch_formula;
  std::string_view torch_scan;
  Trait traits = Trait::None;
  /// Its ReduceOp in torch.distributed. Without one, a sharded axis is gathered before it is reduced.
  std::string_view collective;

  bool has(Trait any) const { return has_any(traits, any); }
  const ElementwiseOp& combiner() const { return op_named(combiner_name); }
  PolymorphicValue identity_in(DataType dtype) const;
};

/// The reductions that users call, and last those that builders and binding introduce, which have no scan.
std::span<const ReductionOp> reduction_ops();
const ReductionOp& reduction_named(std::string_view name);
const ReductionOp& scan_named(std::string_view name);

/// `average_in_float` introduces it. Partial means combine only with their counts, so it has no combiner, and a kernel
/// accumulates it in the class `Average`.
inline constexpr ReductionOp kMean{.name = "mean"};

}  // namespace nvfuser
