#pragma once

#include <optional>

#include "index/condition.h"

namespace nvfuser {

/// Where a consumer's element comes from: the producer's coordinates as functions of the consumer's,
/// which appear as the symbols of `coordinates_of`. They mean something only where `valid` holds.
struct IndexMap {
  std::vector<Index> coordinates;
  Condition valid;

  friend bool operator==(const IndexMap&, const IndexMap&) = default;
};

/// One symbol for each axis of `shape`, named `prefix` and its position.
std::vector<Index> coordinates_of(const Shape& shape, char prefix = 'd');
/// Gives the symbols of `coordinates_of` these values.
Substitution at_coordinates(std::span<const Index> coordinates, char prefix = 'd');

/// Sizes, strides or coordinates, less those of `axes`, which are in ascending order.
template <class T>
std::vector<T> without_axes(std::vector<T> values, const Shape& axes) {
  for (size_t i = axes.size(); i-- > 0;) values.erase(values.begin() + axes[i]);
  return values;
}

/// Axes of size 1 in `from` stretch, and `to` may have more axes in front.
IndexMap broadcast_map(const Shape& from, const Shape& to);
IndexMap reshape_map(const Shape& from, const Shape& to);

/// Strides without gaps, with `order` listing the axes outermost first.
Shape dense_strides(const Shape& shape, std::span<const int64_t> order);
Shape row_major_strides(const Shape& shape);
/// Strides without gaps, in the order of these. Axes of size 1 or stride 0 keep their logical place.
Shape dense_strides_like(const Shape& shape, const Shape& strides);
/// The strides in an offset over `coordinates_of(shape)`, unless it divides.
std::optional<Shape> strides_of(const Index& offset, const Shape& shape);

/// Whether `offset` goes up by one as `symbol` counts up to `extent`.
bool is_contiguous(const Index& offset, Symbol symbol, Traced extent);

/// The most elements, a power of two up to `width`, that one aligned access can take from `offset` as the symbol
/// `element` counts up. `alignment` is that of the buffer, in elements.
int64_t vector_width(const Index& offset, Symbol element, int64_t width, int64_t alignment);

}  // namespace nvfuser
