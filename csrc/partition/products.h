#pragma once

// A product's kernel takes in the work around it. Its epilogue reaches as far as every use of the product meets in one
// value, and its prologue makes the input, with any norm over it.

#include "partition/claims.h"

namespace nvfuser {

/// Marks the value at which each product's epilogue is expected to end, and the gathers that lead to its input.
std::vector<bool> anchors_around_products(const Graph& graph);

/// Claims a kernel for every Product.
void claim_products(const Graph& graph, Claims& claims);

}  // namespace nvfuser
