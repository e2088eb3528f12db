#pragma once

// Splits and Merges, on numbers and on coordinates.

#include "index/index_map.h"
#include "ir/tensor_view.h"

namespace nvfuser {

class Transforms {
 public:
  /// `shape` gives the extents of `from`.
  Transforms(Domain from, const Shape& shape, Domain to);

  Shape transformed_shape() const;
  /// The coordinates in `from` of a point in `to`, which an uneven split may leave outside it.
  IndexMap backward(std::span<const Index> coordinates) const;

 private:
  Domain from_;
  Domain to_;
  std::vector<Expr*> steps_;
  std::unordered_map<const Val*, Number> extents_;
};

}  // namespace nvfuser
