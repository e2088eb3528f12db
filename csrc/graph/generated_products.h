#pragma once

#include "graph/graph.h"

namespace nvfuser {

/// An input of [rows, depth] times the transpose of a weight of [features, depth].
struct ProductSizes {
  int64_t rows = 0;
  int64_t features = 0;
  int64_t depth = 0;
  /// The library would need the weight stored first, as when it is dequantised.
  bool computes_weight = false;
};

/// Returns why the library should run a product of 16-bit floats, or nothing if a kernel should be generated.
using ProductJudge = std::function<std::string_view(const LibraryOp& call, const ProductSizes&)>;

/// Whether it is a call of `matmul` or `linear`.
bool is_product_call(const Node& node);

/// Turns each `matmul` and `linear` that has a generated kernel into a Product, and notes in the others why they have
/// none. Expects `simplify`, and leaves dead nodes.
Graph generate_products(Graph graph, const ProductJudge& judge);

}  // namespace nvfuser
