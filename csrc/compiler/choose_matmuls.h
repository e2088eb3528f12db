#pragma once

#include "graph/graph.h"
#include "plan/matmul_choices.h"
#include "target/target.h"

namespace nvfuser {

/// Makes Matmul nodes of the library's products that the policy asks for, and gives each kernel its epilogue. The
/// others get the reason. Expects `view_around_library_calls`.
Graph choose_matmuls(Graph graph, const Target& target, MatmulPolicy policy);

}  // namespace nvfuser
