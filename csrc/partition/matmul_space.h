#pragma once

// Where the nodes of a graph stand towards a matmul's kernel: what it could compute, and at which row and column.

#include "graph/dataflow.h"

namespace nvfuser {

enum class Standing : uint8_t {
  /// It needs nothing of the kernel, which may therefore load it.
  Before,
  /// It is one of the kernel's anchors, or follows from them by pointwise work of bounded length.
  Inside,
  /// It needs some other kernel that waits for this one.
  After,
};

/// `kernel` is a number in `Node::matmul_kernel`.
std::vector<Standing> standings_towards(const Graph& graph, int32_t kernel);

/// The kernel's anchors, in order. The first is a Matmul.
std::vector<NodeId> anchors_of_matmul(const Graph& graph, int32_t kernel);

/// Which axes of a value run along the product's rows, and which along its columns. Each list is outermost first, and
/// leaves out axes of one element.
struct MatmulSides {
  Shape shape;
  Shape rows;
  Shape columns;
  /// The value leaves out this many last columns, with which the product was padded to whole vectors.
  int64_t padding = 0;

  Shape extents_of(const Shape& axes) const;
  int64_t column_count() const { return product(extents_of(columns)); }
  std::vector<Index> coordinates_at(const Index& row, const Index& column) const;
  /// How many neighbouring columns a reduction over these axes combines, if a thread's warp has them all. Otherwise 0.
  int64_t span_within_warp(const Shape& reduced) const;
};

/// It is absent unless the node reads one of the kernel's products, and has an element for each of its rows and of some
/// share of its columns.
std::optional<MatmulSides> sides_of(const Graph& graph, int32_t kernel, NodeId id);

bool includes_all(const Shape& axes, const Shape& wanted);

}  // namespace nvfuser
