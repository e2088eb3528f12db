#pragma once

#include "ir/nodes.h"

namespace nvfuser {

/// Refuses an expression that does not have the operands, attributes and results of its kind, or that would close a
/// cycle. What needs the op table or the sizes of a call is checked when the fusion is bound.
void require_well_formed(const Expr& expr);

}  // namespace nvfuser
