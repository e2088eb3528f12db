#pragma once

#include <string_view>
#include <vector>

#include "ir/nodes.h"
#include "ops/traits.h"

namespace nvfuser {

/// An op that is neither a row of the elementwise table, a reduction, a scan nor a library call.
struct StructuralOp {
  std::string_view name;
  OpKind kind;
  Trait traits;
};

/// The builders check this, so that an op without a row is an error and does not just get no traits.
bool is_structural_op(OpKind kind, std::string_view name);

/// The ops of all the tables that have any of these traits.
std::vector<std::string_view> names_with(Trait any);

}  // namespace nvfuser
