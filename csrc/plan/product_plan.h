#pragma once

// A product of few rows streams its weights from memory straight into `mma.sync`, with 16 weight rows on one side and 8
// rows of the input on the other. The input waits in shared memory.

#include "partition/partition.h"
#include "partition/product_work.h"
#include "plan/constraints.h"
#include "plan/reduction_group.h"

namespace nvfuser {

/// What the choices depend on.
struct ProductShape : ProductSizes {
  /// A warp has 8 rows of a weight, or of the input, in each of its fragments, and 4 lanes along each row.
  static constexpr int64_t kFragmentRows = 8;
  static constexpr int64_t kLanesInRow = 4;

  int64_t sums = 1;
  /// A lane takes this many weights at a time, for which it loads this much.
  int64_t width = ProductWork::kInputWidth;
  int64_t lane_bytes = Node::kVectorBytes;
  /// How many elements the epilogue loads, at one row and feature.
  int64_t epilogue_loads = 0;
  bool has_norm = false;

  /// `mma.sync` takes two fragments of weights, so with an odd number of sums a warp takes two groups of features.
  int64_t groups() const { return sums % 2 + 1; }
  int64_t weight_fragments() const { return sums * groups(); }
  int64_t input_fragments() const { return ceil_div(rows, kFragmentRows); }
  int64_t accumulators() const { return 2 * weight_fragments() * input_fragments(); }
  /// A lane has the sums of two neighbouring rows in each fragment, and runs the epilogue for each.
  int64_t neighbours() const { return std::min<int64_t>(rows, 2); }
  int64_t epilogues() const { return input_fragments() * neighbours() * groups(); }
  /// How many rows of the input shared memory has room for.
  int64_t staged_rows() const { return rows < kFragmentRows ? ceil_pow2(rows) : round_up(rows, kFragmentRows); }
  /// How much of the depth one load of a warp covers.
  int64_t run() const { return kLanesInRow * width; }
};

/// A product's choices, and what follows from them.
struct ProductTiling : ProductChoices {
  ProductShape shape;

  int64_t threads() const { return kWarp * warps(); }
  int64_t tile() const { return feature_warps * shape.groups() * ProductShape::kFragmentRows; }
  /// How many blocks or clusters there are.
  int64_t blocks() const { return ceil_div(shape.features, tile() * tiles_in_block); }
  /// A block's part of the depth, and how much of that a step covers.
  int64_t share() const { return round_up(ceil_div(shape.depth, cluster), shape.run()); }
  int64_t step() const { return depth_warps * runs * shape.run(); }
  int64_t steps() const { return ceil_div(share(), step()); }
  int64_t steps_in_block() const { return tiles_in_block * steps(); }
  /// The threads that add up the parts of one sum, and those that take one row of the input.
  ReductionGroup depth_group() const;
  ReductionGroup input_group() const;
  int64_t staged_bytes() const { return 2 * shape.staged_rows() * share(); }
};

struct ProductPlan : ProductTiling {
  ProductWork work;
  /// The tensors that its weights are made from, if all are settled.
  std::vector<NodeId> settled;
};

/// How many vectors of the input a thread should load at a time, to evaluate this dataflow of the prologue.
int64_t input_unroll(const Dataflow& flow);

/// Says why the library is expected to be quicker, or else nothing.
std::string_view why_library_product(const ProductSizes& sizes, const Target& target,
                                     MatmulPolicy policy = MatmulPolicy::WhereQuicker);

/// The segment has Form::Product.
ProductPlan plan_product(const Graph& graph, const Partition& parts, const Segment& segment, const Target& target,
                         const Constraints& constraints);

/// The choices that can run, with those that are expected to be quickest first.
std::vector<ProductChoices> product_candidates(ProductShape shape, const Target& target,
                                               const Constraints& constraints = {});

std::string describe(const ProductPlan& plan);

}  // namespace nvfuser
