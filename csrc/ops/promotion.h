#pragma once

#include "ir/nodes.h"

namespace nvfuser {

/// It follows torch.promote_types.
DataType promoteType(DataType a, DataType b);

/// The common type of operands. Tensors of rank above 0 outrank those of rank 0, which outrank
/// scalars; an outranked operand counts only if its kind is higher, and then with its own width.
DataType promoteOperands(const std::vector<Val*>& operands);

}  // namespace nvfuser
