#pragma once

#include "ir/nodes.h"

namespace nvfuser {

/// Refuses arithmetic whose arity or types are not those that its builder gives it, as an Expr made by hand may have.
void require_table_types(const Expr& expr);

}  // namespace nvfuser
