#pragma once

#include <optional>
#include <span>

#include "ops/op_table.h"

namespace nvfuser {

/// The result of an elementwise op on numbers, for the ops that sizes are computed with, whose results
/// the host and the device agree on exactly. Nothing for other ops, or for an integer division by zero.
std::optional<PolymorphicValue> compute_on_host(std::string_view op, std::span<const PolymorphicValue> operands,
                                                DataType result);

/// As that, for any function of real numbers. The last bit may differ from a kernel's, so it is for sizes alone.
std::optional<PolymorphicValue> approximate_on_host(std::string_view op, std::span<const PolymorphicValue> operands,
                                                    DataType result);

}  // namespace nvfuser
