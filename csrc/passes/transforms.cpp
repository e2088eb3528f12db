#include "passes/transforms.h"

#include <ranges>

namespace nvfuser {
namespace {

using Point = std::unordered_map<const Val*, Index>;

Point point_in(const Domain& domain, std::span<const Index> coordinates) {
  Point point;
  for (size_t i = 0; i < domain.size(); ++i) point[domain[i]] = coordinates[i];
  return point;
}

std::vector<Index> coordinates_in(const Domain& domain, const Point& point) {
  std::vector<Index> coordinates;
  for (const IterDomain* id : domain) coordinates.push_back(point.at(id));
  return coordinates;
}

}  // namespace

Transforms::Transforms(Domain from, const Shape& shape, Domain to)
    : from_(std::move(from)), to_(std::move(to)), steps_(transformsBetween(from_, to_)) {
  for (size_t i = 0; i < from_.size(); ++i) extents_[from_[i]] = Number::dynamic(shape[i]);
  for (const Expr* step : steps_) {
    const Number first = extents_.at(step->input(0));
    if (step->kind() == OpKind::Merge) {
      extents_[step->output(0)] = first * extents_.at(step->input(1));
    } else {
      const int64_t factor = step->attribute(0);
      const size_t sized = step->attribute(1);
      extents_[step->output(sized)] = factor;
      extents_[step->output(1 - sized)] = Number::dynamic(ceil_div(first.value, factor));
    }
  }
}

Shape Transforms::transformed_shape() const {
  Shape shape;
  for (const IterDomain* id : to_) shape.push_back(extents_.at(id).value);
  return shape;
}

IndexMap Transforms::backward(std::span<const Index> coordinates) const {
  Point point = point_in(to_, coordinates);
  Condition inside;
  for (const Expr* step : steps_ | std::views::reverse) {
    const Index first = point.at(step->output(0));
    if (step->kind() == OpKind::Merge) {
      point[step->input(0)] = first / extents_.at(step->input(1));
      point[step->input(1)] = first % extents_.at(step->input(1));
    } else {
      const Index whole = first * extents_.at(step->output(1)) + point.at(step->output(1));
      inside &= Condition::below(whole, extents_.at(step->input(0)));
      point[step->input(0)] = whole;
    }
  }
  return {coordinates_in(from_, point), inside};
}

}  // namespace nvfuser
