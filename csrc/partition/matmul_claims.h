#pragma once

// A large product's kernel takes in the anchors that follow from it, wherever a tile has all that they need. Which
// those are is settled once, and kept in `Node::matmul_kernel`.

#include "partition/claims.h"

namespace nvfuser {

/// Gives a kernel that has only its products every anchor that it can take. Returns how many that is.
int64_t gather_epilogue(Graph& graph, int32_t kernel, const std::vector<bool>& is_anchor);

/// Keeps later claims from those kernels' nodes.
void claim_matmuls(const Graph& graph, Claims& claims);
/// Makes their segments, once all the anchors are known.
void settle_matmuls(const Graph& graph, Claims& claims);

}  // namespace nvfuser
