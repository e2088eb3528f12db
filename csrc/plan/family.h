#pragma once

#include <cstdint>

namespace nvfuser {

/// The kinds of kernel that the planner makes. Each has a file in plan/families.
enum class Family : uint8_t {
  /// Nothing is reduced, and the work is one run of elements.
  Pointwise,
  /// Nothing is reduced, and long rows are cut among blocks.
  PointwiseRows,
  /// Nothing is reduced, and a thread keeps to its rows while it goes down the columns.
  PointwiseColumns,
  /// Nothing is reduced, and some operands are in another order than the results.
  Transpose,
  /// Neighbours in memory are reduced or scanned together.
  InnerReduction,
  /// Neighbours in memory go into different results.
  OuterReduction,
  /// An inner reduction whose blocks also keep partial sums of an outer one, as in a norm's backward pass.
  InnerOuterReduction,
  /// A matrix product. It is planned by plan/product_plan.h if it has few rows, and otherwise by plan/matmul_plan.h.
  Product,
};

/// What a planned kernel is, in as much detail as a profile names it.
struct KernelKind {
  Family family;
  int64_t passes = 1;
  bool is_scan = false;
};

}  // namespace nvfuser
