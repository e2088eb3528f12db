#pragma once

#include "graph/generated_products.h"
#include "partition/segment.h"

namespace nvfuser {

/// One kernel's products, which share their input, with all that is computed before and after them. Its indices are
/// over the three symbols here.
struct ProductWork : ProductSizes {
  static constexpr Symbol kRow = "row";
  static constexpr Symbol kFeature = "feature";
  /// It counts along the summed axis, by as many elements as a dataflow reads.
  static constexpr Symbol kVector = "vector";
  /// The input is read in vectors of this many elements.
  static constexpr int64_t kInputWidth = 8;

  /// A reduction along each row of the input, such as a norm's, which every block makes for itself.
  struct Reduction {
    NodeId node;
    /// It reads kInputWidth elements of the operand.
    Dataflow terms;
  };

  DataType dtype = DataType::Null;
  /// A lane takes this many neighbouring weights at a time: one vector of the largest tensor that they are made from.
  int64_t width = 0;
  std::vector<Reduction> reductions;
  /// It reads kInputWidth elements.
  Dataflow input;
  /// It writes what follows from a row's sums at one feature: two elements, if it rotates pairs, and otherwise one.
  Dataflow epilogue;
  /// The Loads of the epilogue that are those sums: a gate's and its value's, say, or two features of one product.
  std::vector<ValueId> sums;
  /// For each sum, this reads `width` elements of its weight.
  std::vector<Dataflow> weights;
};

/// Works out the kernel that writes `anchor`, and that computes the products and reductions in `inner` where it would
/// load them. Returns nothing if no kernel can, or if it would compute a sum twice.
std::optional<ProductWork> product_work(const Graph& graph, NodeId anchor, std::span<const NodeId> inner,
                                        std::vector<bool> is_anchor);

Segment segment_of(const Graph& graph, NodeId anchor, const ProductWork& work);

}  // namespace nvfuser
