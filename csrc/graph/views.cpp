#include "graph/views.h"

#include <algorithm>

#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 60;

}  // namespace

void require_countable(std::string_view op, const Shape& shape) {
  int64_t bytes = Node::kVectorBytes;
  for (const int64_t size : shape) {
    NVF_REQUIRE(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) && bytes < kMostBytes,
                "{}: a tensor of sizes {} is too large", op, shape);
  }
}

NodeId add_view(Graph& graph, NodeId x, Shape shape, IndexMap map) {
  attributes::View view;
  view.maps.push_back(std::move(map));
  return graph.add({NodeKind::View, graph[x].dtype, std::move(shape), {x}, std::move(view)});
}

std::vector<Reach> through_views(const Graph& graph, NodeId x) {
  std::vector<Reach> chain{{x, coordinates_of(graph[x].shape)}};
  for (int64_t mentions = 0; is_plain_view(graph[x]) && mentions <= fitted::kMostMentions; x = graph[x].operands[0]) {
    const Substitution at = at_coordinates(chain.back().coordinates);
    chain.push_back({graph[x].operands[0], substitute(graph[x].maps()[0].coordinates, at)});
    mentions = 0;
    for (const Index& coordinate : chain.back().coordinates)
      coordinate.for_each_symbol([&](const Atom&) { ++mentions; });
  }
  return chain;
}

NodeId add_broadcast(Graph& graph, NodeId x, std::span<const int64_t> is_new) {
  Shape shape;
  IndexMap map;
  for (const int64_t axis_is_new : is_new) {
    const int64_t size = axis_is_new ? 1 : graph[x].shape[map.coordinates.size()];
    if (!axis_is_new) map.coordinates.push_back(Index::counter(Symbol::coordinate(shape.size()), size));
    shape.push_back(size);
  }
  return add_view(graph, x, std::move(shape), std::move(map));
}

NodeId add_expand(Graph& graph, std::string_view op, NodeId x, Shape sizes) {
  const Shape from = graph[x].shape;
  const size_t added = sizes.size() - from.size();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const int64_t own = axis < added ? 1 : from[axis - added];
    if (sizes[axis] == -1) sizes[axis] = own;
    NVF_REQUIRE(sizes[axis] >= 0 && (own == 1 || own == sizes[axis]),
                "{}: axis {} has size {}, so it cannot be expanded to {}", op, axis, own, sizes[axis]);
  }
  require_countable(op, sizes);
  return sizes == from ? x : add_view(graph, x, sizes, broadcast_map(from, sizes));
}

NodeId add_permute(Graph& graph, NodeId x, std::span<const int64_t> new2old) {
  Shape shape;
  IndexMap map{std::vector<Index>(new2old.size())};
  for (const int64_t old : new2old) {
    map.coordinates[old] = Index::counter(Symbol::coordinate(shape.size()), graph[x].shape[old]);
    shape.push_back(graph[x].shape[old]);
  }
  return add_view(graph, x, std::move(shape), std::move(map));
}

NodeId add_squeeze(Graph& graph, NodeId x, std::span<const int64_t> axes) {
  Shape shape;
  IndexMap map;
  for (int64_t axis = 0; const int64_t size : graph[x].shape) {
    const bool is_dropped = std::ranges::count(axes, axis) != 0;
    NVF_REQUIRE(!is_dropped || size == 1, "squeeze: expected size 1 on axis {}, but got sizes {}", axis,
                graph[x].shape);
    map.coordinates.push_back(Index::counter(Symbol::coordinate(shape.size()), size));
    if (!is_dropped) shape.push_back(size);
    ++axis;
  }
  return add_view(graph, x, std::move(shape), std::move(map));
}

NodeId add_reshape(Graph& graph, NodeId x, Shape sizes) {
  const Shape asked = sizes;
  const int64_t elements = graph[x].elements();
  require_countable("reshape", sizes);
  if (const auto inferred = std::ranges::find(sizes, -1); inferred != sizes.end()) {
    const int64_t others = -product(sizes);
    if (others > 0) *inferred = elements / others;
  }
  NVF_REQUIRE(product(sizes) == elements && std::ranges::none_of(sizes, [](int64_t size) { return size < 0; }),
              "reshape: sizes {} do not fit the {} elements of a tensor of sizes {}", asked, elements, graph[x].shape);
  if (elements == 0) return graph.add(constant_node(graph[x].dtype, sizes));
  return add_view(graph, x, sizes, reshape_map(graph[x].shape, sizes));
}

NodeId add_slice(Graph& graph, NodeId x, std::span<const int64_t> bounds, bool is_normalized) {
  const size_t rank = graph[x].shape.size();
  Shape shape;
  IndexMap map;
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t size = graph[x].shape[axis];
    const auto inside = [&](int64_t bound) { return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size); };
    const int64_t start = inside(bounds[axis]);
    const int64_t end = std::max(start, inside(bounds[rank + axis]));
    const int64_t step = bounds[2 * rank + axis];
    NVF_REQUIRE(step > 0, "slice: expected a positive stride on axis {}, but got {}", axis, step);
    NVF_REQUIRE(!is_normalized || (start == bounds[axis] && end == bounds[rank + axis]),
                "slice: with manual_normalization the range must lie within 0 to {} on axis {}, but got {} to {}", size,
                axis, bounds[axis], bounds[rank + axis]);
    shape.push_back(end == start ? 0 : 1 + (end - start - 1) / step);
    map.coordinates.push_back(Index::counter(Symbol::coordinate(axis), shape.back()) * Number::dynamic(step) +
                              Number::dynamic(start));
  }
  return add_view(graph, x, std::move(shape), std::move(map));
}

NodeId add_select(Graph& graph, NodeId x, int64_t axis, int64_t position) {
  Shape shape = graph[x].shape;
  const int64_t size = shape[axis];
  NVF_REQUIRE(-size <= position && position < size, "select: index {} is out of range for axis {} of size {}", position,
              axis, size);
  shape.erase(shape.begin() + axis);
  IndexMap map{coordinates_of(shape)};
  map.coordinates.insert(map.coordinates.begin() + axis, Number::dynamic(floor_mod(position, size)));
  return add_view(graph, x, std::move(shape), std::move(map));
}

NodeId add_filled_view(Graph& graph, NodeId x, NodeId fill, const Shape& shape, IndexMap map) {
  if (graph[x].elements() == 0) return graph.add_copy(add_view(graph, fill, shape, {}));
  return graph.add({.kind = NodeKind::View,
                    .dtype = graph[x].dtype,
                    .shape = shape,
                    .operands = {x, fill},
                    .attributes = attributes::View{{std::move(map), {}}}});
}

NodeId add_pad(Graph& graph, NodeId x, NodeId fill, std::span<const int64_t> widths) {
  const Shape from = graph[x].shape;
  Shape shape = from;
  Shape before(from.size());
  for (size_t pair = 0; pair < widths.size() / 2; ++pair) {
    const size_t axis = from.size() - 1 - pair;
    before[axis] = widths[2 * pair];
    const int64_t after = widths[2 * pair + 1];
    const auto is_sane = [](int64_t width) { return -kMostBytes < width && width < kMostBytes; };
    NVF_REQUIRE(is_sane(before[axis]) && is_sane(after), "pad: widths {} are too large", widths);
    shape[axis] += before[axis] + after;
    NVF_REQUIRE(shape[axis] >= 0, "pad: widths {} and {} trim more than the {} elements of axis {}", before[axis],
                after, from[axis], axis);
  }
  require_countable("pad", shape);
  IndexMap map{coordinates_of(shape)};
  for (size_t axis = 0; axis < from.size(); ++axis) {
    Index& coordinate = map.coordinates[axis];
    map.valid &= Condition::at_least(coordinate, Number::dynamic(before[axis])) &
                 Condition::below(coordinate, Number::dynamic(before[axis] + from[axis]));
    coordinate += Number::dynamic(-before[axis]);
  }
  return add_filled_view(graph, x, fill, shape, map);
}

NodeId add_cat(Graph& graph, std::span<const NodeId> pieces, int64_t axis) {
  Node cat{.kind = NodeKind::View,
           .dtype = graph[pieces[0]].dtype,
           .shape = graph[pieces[0]].shape,
           .attributes = attributes::View()};
  cat.shape[axis] = 0;
  for (const NodeId piece : pieces) {
    Shape others = graph[piece].shape;
    others[axis] = cat.shape[axis];
    NVF_REQUIRE(others == cat.shape, "cat: sizes may differ only on axis {}, but got {} and {}", axis,
                graph[pieces[0]].shape, graph[piece].shape);
    cat.shape[axis] += graph[piece].shape[axis];
    require_countable("cat", cat.shape);
    if (graph[piece].shape[axis] > 0) cat.operands.push_back(piece);
  }
  if (cat.operands.size() <= 1) return graph.add_copy(cat.operands.empty() ? pieces[0] : cat.operands[0]);
  if (cat.operands.size() > fitted::kMostCatPieces) {
    std::vector<NodeId> groups;
    for (std::span rest(cat.operands); !rest.empty();
         rest = rest.subspan(std::min<size_t>(rest.size(), fitted::kMostCatPieces))) {
      groups.push_back(add_cat(graph, rest.first(std::min<size_t>(rest.size(), fitted::kMostCatPieces)), axis));
    }
    return add_cat(graph, groups, axis);
  }
  for (int64_t start = 0; const NodeId piece : cat.operands) {
    const int64_t end = start + graph[piece].shape[axis];
    IndexMap& map = cat.as<attributes::View>().maps.emplace_back(IndexMap{coordinates_of(cat.shape)});
    Index& along = map.coordinates[axis];
    map.valid = Condition::at_least(along, Number::dynamic(start)) & Condition::below(along, Number::dynamic(end));
    along += Number::dynamic(-start);
    start = end;
  }
  return graph.add(std::move(cat));
}

}  // namespace nvfuser
