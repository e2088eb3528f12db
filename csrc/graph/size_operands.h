#pragma once

// The scalars that sizes are computed from. A program is compiled for their values, and takes the others as arguments.

#include <span>
#include <unordered_set>

#include "ir/fusion.h"

namespace nvfuser {

/// The inputs of an expression that are sizes or bounds. They follow its other inputs.
std::span<Val* const> size_operands(const Expr& expr);

/// The size operands of these sorted expressions, and all that they are computed from. The scalars in `also` count as
/// size operands.
std::unordered_set<const Val*> values_deciding_shapes(const std::vector<Expr*>& exprs, std::span<Val* const> also = {});

/// For each input, whether it is a scalar that some size is computed from.
std::vector<bool> decides_shapes(const Fusion& fusion, std::span<Val* const> also = {});

}  // namespace nvfuser
