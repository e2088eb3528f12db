#pragma once

#include "compiler/product_routes.h"
#include "target/target.h"

namespace nvfuser {

constexpr std::string_view kExpectedSlower = "the library and a separate kernel are expected to be quicker";

/// Makes Matmul nodes of the library's products that the policy asks for, and gives each kernel its epilogue. The
/// others get the reason. Expects `view_around_library_calls`.
Graph choose_matmuls(Graph graph, const Target& target, MatmulPolicy policy, const ProductRoutes& routes);

}  // namespace nvfuser
