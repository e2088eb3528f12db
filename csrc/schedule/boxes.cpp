#include "schedule/boxes.h"

#include <ranges>

#include "support/require.h"

namespace nvfuser {
namespace {

/// Coordinates are signed 32-bit numbers.
constexpr int64_t kLongestDimension = int64_t{1} << 31;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

}  // namespace

Boxes::Boxes(const PlacedTensor& copy, const TensorView& global, const Node& node, const Nest::Point& point,
             const Nest::Point& corner)
    : nest_(copy.nest),
      tensor_(*copy.tensor),
      node_(node),
      name_(copy.tensor->toString()),
      parts_(point.values.size()) {
  for (size_t depth = 0; const Nest::Axis axis : nest_.loops()) {
    if (copy.types[depth++] == ParallelType::Bulk && axis != Nest::kUnit)
      parts_[axis] = {Part::Kind::Tile, nest_.extent(axis).value, 1, point.values[axis]};
  }
  for (const Nest::Step& step : nest_.steps() | std::views::reverse) {
    const Part operand = operand_of(step, point);
    for (const Nest::Axis in : step.in) {
      parts_[in] = operand;
      if (operand.kind == Part::Kind::Tile) parts_[in] = {operand.kind, nest_.extent(in).value, 1, point.values[in]};
    }
  }
  list_global_axes(global);
  for (const Nest::Step& step : nest_.steps()) {
    if (parts_[step.in[0]].kind == Part::Kind::Viewed) view(step);
  }
  for (Dimension& dimension : dimensions_) {
    dimension.part = parts_[dimension.axis];
    dimension.coordinate = corner.values[dimension.axis];
  }
  // The shortest row that TMA moves serves a tensor of one element.
  if (dimensions_.empty()) {
    const Part row{Part::Kind::Boxed, TensorMap::kAlignment / dataTypeSize(node.dtype)};
    dimensions_.push_back({Nest::kUnit, 1, 1, true, row});
  }
}

Boxes::Part Boxes::operand_of(const Nest::Step& step, const Nest::Point& point) const {
  using enum Part::Kind;
  const Part& outer = parts_[step.out.front()];
  const Part& inner = parts_[step.out.back()];
  if (outer.kind == inner.kind && (outer.kind == Counter || outer.kind == Tile)) return {outer.kind};
  NVF_REQUIRE(step.kind != OpKind::Swizzle,
              "{}: a TMA copy can swizzle two axes of its tile, or two that count instructions, but not a mixture",
              name_);
  if (step.kind == OpKind::Merge) return {Viewed};
  const int64_t inner_extent = nest_.extent(step.out[1]).value;
  if (outer.kind == Counter && inner.kind != Viewed && inner_extent % inner.box == 0)
    return {Boxed, inner.box, inner.step, inner.place};
  if (outer.kind == Tile && inner.kind == Counter)
    return {Strided, nest_.extent(step.in[0]).value, inner_extent, point.values[step.out[0]]};
  if (outer.kind == Boxed && outer.step == 1 && inner.kind == Tile)
    return {Boxed, outer.box * inner_extent, 1, outer.place * inner_extent + inner.place};
  return {Viewed};
}

void Boxes::list_global_axes(const TensorView& global) {
  const Domain own = tensor_.dims();
  const std::vector<int64_t> order = global.memoryOrder();
  const Contiguity flags = global.memoryContiguity();
  bool is_contiguous = true;
  int64_t dense_stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    const Nest::Axis axis = nest_.axis_of(own[order[i]]);
    const int64_t size = node_.shape[order[i]];
    const int64_t stride = node_.strides[order[i]];
    is_contiguous &= !global.isFusionInput() || flags[i].value_or(true);
    if (axis == Nest::kUnit) continue;
    if (stride == 0 && own[order[i]]->isBroadcast()) {
      NVF_REQUIRE(parts_[axis].kind == Part::Kind::Counter,
                  "{}: its TMA tile comes partly of logical axis {}, which is broadcast", name_, order[i]);
      continue;
    }
    dimensions_.push_back({axis, size, stride, is_contiguous && stride == dense_stride});
    is_contiguous = true;
    dense_stride = size * stride;
  }
}

void Boxes::view(const Nest::Step& step) {
  const auto find = [&](Nest::Axis axis) {
    const auto found = std::ranges::find(dimensions_, axis, &Dimension::axis);
    NVF_REQUIRE(found != dimensions_.end(),
                "{}: its TMA tile comes of a merge with an axis that it lacks and its consumer has; inline it less",
                name_);
    return found;
  };
  const auto inner = find(step.in.back());
  if (step.kind == OpKind::Merge) {
    const auto outer = find(step.in[0]);
    NVF_REQUIRE(outer == inner + 1 && outer->is_contiguous,
                "{}: its TMA box is cut from a merge of axes of sizes {} and {}, which must be neighbours in memory, "
                "in that order, and declared contiguous",
                name_, outer->size, inner->size);
    *inner = {step.out[0], outer->size * inner->size, inner->stride, inner->is_contiguous};
    dimensions_.erase(outer);
    return;
  }
  const int64_t factor = nest_.extent(step.out[1]).value;
  const int64_t rest = nest_.extent(step.out[0]).value;
  NVF_REQUIRE(rest * factor == inner->size,
              "{}: a split that makes two dimensions of a TMA copy must divide evenly, but {} is not {} x {}", name_,
              inner->size, rest, factor);
  *inner = {step.out[1], factor, inner->stride, inner->is_contiguous};
  dimensions_.insert(inner + 1, {step.out[0], rest, inner->stride * factor, true});
}

Index Boxes::place_in_tile() const {
  Index place;
  for (const Dimension& dimension : dimensions_ | std::views::reverse)
    place = place * ceil_div(dimension.part.box, dimension.part.step) + dimension.part.place;
  return place;
}

bool Boxes::overshoots() const {
  return std::ranges::any_of(dimensions_, [](const Dimension& dimension) {
    return dimension.part.box % dimension.part.step != 0 && dimension.part.box < dimension.size;
  });
}

std::vector<Boxes::Dimension> Boxes::joined(int64_t swizzle_bytes) const {
  using enum Part::Kind;
  std::vector<Dimension> all = dimensions_;
  const auto join_where = [&](const auto& can_join) {
    for (size_t i = 0; i + 1 < all.size();) {
      Dimension& inner = all[i];
      const Dimension& outer = all[i + 1];
      if (!outer.is_contiguous || inner.size * outer.size > kLongestDimension || !can_join(outer, inner, i == 0)) {
        ++i;
        continue;
      }
      inner.coordinate += outer.coordinate * Number::dynamic(inner.size);
      inner.size *= outer.size;
      inner.part.box *= outer.part.box;
      if (inner.part.kind == Tile && inner.part.box != inner.size) inner.part.kind = Boxed;
      all.erase(all.begin() + static_cast<int64_t>(i) + 1);
    }
  };
  join_where([&](const Dimension& outer, const Dimension& inner, bool is_innermost) {
    if (outer.size == 1 && outer.part.box == 1) return true;
    const int64_t longest =
        is_innermost && swizzle_bytes != 0 ? swizzle_bytes / dataTypeSize(node_.dtype) : TensorMap::kLongestBox;
    return outer.part.kind == inner.part.kind &&
           (inner.part.kind == Counter || (inner.part.kind == Tile && outer.size * inner.size <= longest));
  });
  join_where([](const Dimension& outer, const Dimension& inner, bool /*is_innermost*/) {
    return outer.part.kind == Counter && inner.part.kind == Tile;
  });
  // An even split by 1 leaves such a dimension innermost.
  while (all.size() > 1 && all[0].size == 1 && all[0].part.box == 1 && all[0].is_contiguous) all.erase(all.begin());
  return all;
}

std::pair<TensorMap, std::vector<Index>> Boxes::map(int64_t swizzle_bytes) const {
  const std::vector<Dimension> dimensions = joined(swizzle_bytes);
  NVF_REQUIRE(dimensions[0].is_contiguous,
              "{}: the innermost dimension of a TMA copy must be contiguous, and declared so", name_);
  TensorMap map{.element_bytes = dataTypeSize(node_.dtype), .swizzle_bytes = swizzle_bytes};
  std::vector<Index> corner;
  for (const Dimension& each : dimensions) {
    map.dimensions.push_back({each.size, each.stride * map.element_bytes, each.part.box, each.part.step});
    corner.push_back(each.coordinate);
  }
  check_limits(map);
  return {std::move(map), std::move(corner)};
}

void Boxes::check_limits(const TensorMap& map) const {
  constexpr int64_t kAlignment = TensorMap::kAlignment;
  const auto listed = [&](int64_t TensorMap::Dimension::* field) {
    std::vector<int64_t> values;
    for (const TensorMap::Dimension& dimension : map.dimensions) values.push_back(dimension.*field);
    return values;
  };
  const auto require = [&](bool holds, const std::string& rule) {
    NVF_REQUIRE(holds, "{}: {}; innermost first, its tensor map has sizes {}, strides of {} bytes and the box {}",
                name_, rule, listed(&TensorMap::Dimension::size), listed(&TensorMap::Dimension::stride),
                listed(&TensorMap::Dimension::box));
  };
  require(map.dimensions.size() <= TensorMap::kMostDimensions, "a TMA copy has at most 5 dimensions");
  require(map.dimensions[0].step == 1, "the innermost dimension of a TMA copy cannot have an element stride");
  const int64_t row_bytes = map.dimensions[0].box * map.element_bytes;
  require(row_bytes % kAlignment == 0,
          fmt::format("the innermost side of a TMA box must be a multiple of 16 bytes, but is {}", row_bytes));
  require(map.swizzle_bytes == 0 || row_bytes == map.swizzle_bytes,
          fmt::format("the innermost side of a swizzled TMA box must be the swizzle's {} bytes, but is {}",
                      map.swizzle_bytes, row_bytes));
  require(node_.alignment % kAlignment == 0, "the address of a tensor that TMA copies must be a multiple of 16 bytes");
  for (int64_t reach = 0; const auto& [size, stride, box, step] : map.dimensions) {
    require(size <= kLongestDimension, "a dimension of a TMA copy has at most 2^31 elements");
    require(box <= TensorMap::kLongestBox, "a side of a TMA box has at most 256 elements");
    require(step <= TensorMap::kLongestStep, fmt::format("a TMA element stride is at most 8, but one is {}", step));
    require(reach == 0 || (stride % kAlignment == 0 && stride < kStrideLimit),
            "the outer strides of a TMA copy must be multiples of 16 bytes, below 2^40");
    require(stride >= reach, "the dimensions of a TMA copy may not overlap");
    reach = stride * size;
  }
}

}  // namespace nvfuser
