#include "index/index_map.h"

#include <algorithm>

namespace nvfuser {

std::vector<Index> coordinates_of(const Shape& shape, char prefix) {
  std::vector<Index> coordinates;
  coordinates.reserve(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    coordinates.push_back(Index::counter(Symbol::coordinate(axis, prefix), shape[axis]));
  }
  return coordinates;
}

Substitution at_coordinates(std::span<const Index> coordinates, char prefix) {
  Substitution values;
  values.reserve(coordinates.size());
  for (size_t axis = 0; axis < coordinates.size(); ++axis) {
    values.emplace_back(Symbol::coordinate(axis, prefix), coordinates[axis]);
  }
  return values;
}

IndexMap broadcast_map(const Shape& from, const Shape& to) {
  std::vector<Index> coordinates = coordinates_of(to);
  coordinates.erase(coordinates.begin(), coordinates.end() - std::ssize(from));
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == 1) coordinates[axis] = 0;
  }
  return {.coordinates = coordinates};
}

IndexMap reshape_map(const Shape& from, const Shape& to) {
  return {.coordinates = unflatten(offset_of(coordinates_of(to), row_major_strides(to)), from)};
}

Shape dense_strides(const Shape& shape, std::span<const int64_t> order) {
  Shape strides(shape.size());
  int64_t inner = 1;
  for (size_t position = order.size(); position-- > 0;) {
    strides[order[position]] = inner;
    inner *= std::max<int64_t>(shape[order[position]], 1);
  }
  return strides;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  return strides;
}

Shape dense_strides_like(const Shape& shape, const Shape& strides) {
  const auto has_say = [&](int64_t axis) { return shape[axis] > 1 && strides[axis] != 0; };
  SmallVector<int64_t, 8> sorted;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (has_say(axis)) sorted.push_back(axis);
  }
  const auto stride_of = [&](int64_t axis) { return strides[axis]; };
  if (std::ranges::is_sorted(sorted, std::greater(), stride_of)) return row_major_strides(shape);
  std::ranges::stable_sort(sorted, std::greater(), stride_of);
  Shape order(shape.size());
  for (size_t next = 0, axis = 0; axis < shape.size(); ++axis)
    order[axis] = has_say(static_cast<int64_t>(axis)) ? sorted[next++] : static_cast<int64_t>(axis);
  return dense_strides(shape, order);
}

std::optional<Shape> strides_of(const Index& offset, const Shape& shape) {
  if (!offset.is_affine()) return std::nullopt;
  Shape strides;
  for (size_t axis = 0; axis < shape.size(); ++axis) strides.push_back(offset.scale_of(Symbol::coordinate(axis)));
  return strides;
}

bool is_contiguous(const Index& offset, Symbol symbol, Traced extent) {
  return !(offset - Index::counter(symbol, extent)).mentions(symbol);
}

int64_t vector_width(const Index& offset, Symbol element, int64_t width, int64_t alignment) {
  const Index first = offset - Index::counter(element, width);
  if (first.mentions(element)) return 1;
  const int64_t common = gcd(std::gcd(width, alignment), first.multiple());
  return common & -common;
}

}  // namespace nvfuser
