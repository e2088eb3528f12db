#pragma once

#include "partition/partition.h"
#include "plan/constraints.h"
#include "target/target.h"

namespace nvfuser {

/// Finds reductions down the columns of what another kernel reduces along its rows, as in the backward of a norm.
/// Each becomes a Partial node, which can join that kernel, and a small reduction over its blocks.
/// Returns whether it changed the graph, which must then be partitioned again.
bool split_column_sums(Graph& graph, const Partition& parts, const Target& target, const Constraints& constraints);

}  // namespace nvfuser
