#pragma once

#include <optional>
#include <span>

#include "ir/nodes.h"

namespace nvfuser {

/// The result of an elementwise op or a cast on numbers, if the host and the device agree on it exactly. There is none
/// for an op whose row has no such function, or for an integer division by zero. For a size, the last bit may differ.
std::optional<PolymorphicValue> compute_on_host(const Expr& expr, std::span<const PolymorphicValue> operands,
                                                bool is_for_size);

}  // namespace nvfuser
