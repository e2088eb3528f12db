#include "partition/product_work.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// Which two elements of the epilogue's innermost axis of features one thread takes, as a rotation needs them.
enum class Pairing : uint8_t { None, Halves, Neighbours };

/// The epilogue's axes that run along the rows, and those that run along the features. Each list is outermost first.
struct Sides {
  std::vector<size_t> rows;
  std::vector<size_t> features;
};

Shape extents_of(const Shape& shape, std::span<const size_t> axes) {
  Shape extents;
  for (const size_t axis : axes) extents.push_back(shape[axis]);
  return extents;
}

class Analysis {
 public:
  Analysis(const Graph& graph, NodeId anchor, std::span<const NodeId> inner, std::vector<bool> is_anchor)
      : graph_(graph), anchor_(anchor), inner_(inner), is_loaded_(std::move(is_anchor)) {
    for (const NodeId id : inner) is_loaded_[id] = true;
  }

  std::optional<ProductWork> run() && {
    const std::optional<Sides> sides = sides_of_epilogue();
    const auto fits = [&](Pairing pairing) { return lay_out_epilogue(*sides, pairing); };
    if (!sides || std::ranges::none_of(std::array{Pairing::None, Pairing::Halves, Pairing::Neighbours}, fits))
      return std::nullopt;
    read_weights();
    if (!read_input()) return std::nullopt;
    return std::move(work_);
  }

 private:
  bool is_inner(const Flow& value) const {
    return value.kind == FlowKind::Load && std::ranges::count(inner_, value.node) != 0;
  }

  Dataflow epilogue_at(std::span<const Anchor> places) const {
    if (graph_[anchor_].kind != NodeKind::Product) return evaluate(graph_, places, is_loaded_);
    Dataflow flow = evaluate_reads(graph_, places, is_loaded_);
    flow.writes[0].offset = flow[0].index;
    return flow;
  }

  std::optional<Sides> sides_of_epilogue() const {
    const Shape& shape = domain_of(graph_, anchor_);
    const Dataflow flow = epilogue_at({{Anchor{anchor_, coordinates_of(shape)}}});
    const auto sum = std::ranges::find_if(flow.values, [&](const Flow& value) { return is_inner(value); });
    if (sum == flow.values.end() || graph_[sum->node].kind != NodeKind::Product) return std::nullopt;
    const auto step = [&](size_t side, size_t axis) {
      const auto at = [&](int64_t position) {
        return sum->coordinates[side].evaluate(
            [&](const Atom& atom) { return atom.symbol == Symbol::coordinate(axis) ? position : 0; });
      };
      return std::abs(at(1) - at(0));
    };
    Sides sides;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1)
        (sum->coordinates[0].mentions(Symbol::coordinate(axis)) ? sides.rows : sides.features).push_back(axis);
    }
    std::ranges::stable_sort(sides.rows, std::greater(), [&](size_t axis) { return step(0, axis); });
    std::ranges::stable_sort(sides.features, std::greater(), [&](size_t axis) { return step(1, axis); });
    return sides;
  }

  bool lay_out_epilogue(const Sides& sides, Pairing pairing) {
    const Shape& shape = domain_of(graph_, anchor_);
    Shape features = extents_of(shape, sides.features);
    if (pairing != Pairing::None) {
      if (features.empty() || features.back() % 2 != 0) return false;
      features.back() /= 2;
    }
    work_.rows = product(extents_of(shape, sides.rows));
    work_.features = product(features);
    std::vector<Anchor> places = {{anchor_, std::vector<Index>(shape.size())}};
    const auto spread = [&](const Index& flat, std::span<const size_t> axes, const Shape& extents) {
      for (size_t i = 0; Index& coordinate : unflatten(flat, extents))
        places[0].coordinates[axes[i++]] = std::move(coordinate);
    };
    spread(row(), sides.rows, extents_of(shape, sides.rows));
    spread(Index::counter(ProductWork::kFeature, work_.features), sides.features, features);
    if (pairing != Pairing::None) {
      const size_t axis = sides.features.back();
      if (pairing == Pairing::Neighbours) places[0].coordinates[axis] = places[0].coordinates[axis] * 2;
      places.push_back(places[0]);
      places[1].coordinates[axis] += pairing == Pairing::Halves ? Number::dynamic(features.back()) : 1;
    }
    work_.epilogue = epilogue_at(places);
    return find_sums();
  }

  /// Returns whether a thread can have all the sums that its part of the epilogue needs, and no other thread needs
  /// them.
  bool find_sums() {
    work_.sums.clear();
    std::map<NodeId, int64_t> computed;
    for (ValueId id = 0; id < work_.epilogue.size(); ++id) {
      const Flow& value = work_.epilogue[id];
      if (!is_inner(value)) continue;
      const Node& node = graph_[value.node];
      if (node.kind != NodeKind::Product || node.shape[0] != work_.rows || !value.when.is_true() ||
          !value.gathered.empty() || value.coordinates[0] != row() || value.coordinates[1].mentions(ProductWork::kRow))
        return false;
      if ((computed[value.node] += work_.features) > node.shape[1]) return false;
      work_.sums.push_back(id);
    }
    return !work_.sums.empty() && std::ssize(work_.sums) <= fitted::kMostSums;
  }

  const Node& first_product() const { return graph_[work_.epilogue[work_.sums[0]].node]; }
  Index row() const { return Index::counter(ProductWork::kRow, work_.rows); }

  /// Reads `width` neighbours along the depth. `place` gives the coordinates of each.
  Dataflow read_along_depth(NodeId id, int64_t width,
                            const std::function<std::vector<Index>(const Index&)>& place) const {
    const Index first = Index::counter(ProductWork::kVector, work_.depth / width) * width;
    std::vector<Anchor> reads;
    for (int64_t element = 0; element < width; ++element) reads.push_back({id, place(first + element)});
    return evaluate_reads(graph_, reads, is_loaded_);
  }

  Dataflow read_weight(ValueId sum, int64_t width) const {
    const Flow& value = work_.epilogue[sum];
    return read_along_depth(graph_[value.node].operands[1], width,
                            [&](const Index& depth) { return std::vector{value.coordinates[1], depth}; });
  }

  void read_weights() {
    const Node& input = graph_[first_product().operands[0]];
    work_.dtype = input.dtype;
    work_.depth = input.shape[1];
    for (work_.width = ProductWork::kInputWidth;; work_.width *= 2) {
      work_.weights = {read_weight(work_.sums[0], work_.width)};
      std::map<NodeId, int64_t> bytes;
      int64_t most = 0;
      for (const Flow& value : work_.weights[0].values) {
        if (value.kind == FlowKind::Load) most = std::max(most, bytes[value.node] += dataTypeSize(value.dtype));
      }
      if (most >= Node::kVectorBytes || work_.width == fitted::kMostWeightsInLane ||
          work_.depth % (2 * work_.width) != 0)
        break;
    }
    for (const ValueId sum : std::span(work_.sums).subspan(1)) work_.weights.push_back(read_weight(sum, work_.width));
  }

  /// Adds the inner reductions that `flow` needs, after those that they need. Returns whether all are along its own
  /// row.
  bool add_reductions_of(const Dataflow& flow) {
    for (const Flow& value : flow.values) {
      if (!is_inner(value)) continue;
      const Node& node = graph_[value.node];
      if (node.kind != NodeKind::Reduce || offset_of(value.coordinates, row_major_strides(node.shape)) != row())
        return false;
      if (std::ranges::count(work_.reductions, value.node, &ProductWork::Reduction::node) != 0) continue;
      const Shape& shape = graph_[node.operands[0]].shape;
      const Shape& axes = node.reduction().axes;
      Shape reduced;
      for (const int64_t axis : axes) reduced.push_back(shape[axis]);
      if (node.elements() != work_.rows || product(reduced) != work_.depth) return false;
      Dataflow terms = read_along_depth(node.operands[0], ProductWork::kInputWidth, [&](const Index& depth) {
        std::vector<Index> coordinates = unflatten(row(), node.shape);
        for (size_t i = 0; Index& coordinate : unflatten(depth, reduced))
          coordinates.insert(coordinates.begin() + axes[i++], std::move(coordinate));
        return coordinates;
      });
      if (!add_reductions_of(terms)) return false;
      work_.reductions.push_back({value.node, std::move(terms)});
    }
    return true;
  }

  bool read_input() {
    work_.input = read_along_depth(first_product().operands[0], ProductWork::kInputWidth,
                                   [&](const Index& depth) { return std::vector{row(), depth}; });
    const auto needs_inner = [&](const Dataflow& weight) {
      return std::ranges::any_of(weight.values, [&](const Flow& value) { return is_inner(value); });
    };
    return add_reductions_of(work_.input) && std::ranges::none_of(work_.weights, needs_inner);
  }

  const Graph& graph_;
  NodeId anchor_;
  std::span<const NodeId> inner_;
  std::vector<bool> is_loaded_;
  ProductWork work_;
};

}  // namespace

std::optional<ProductWork> product_work(const Graph& graph, NodeId anchor, std::span<const NodeId> inner,
                                        std::vector<bool> is_anchor) {
  return Analysis(graph, anchor, inner, std::move(is_anchor)).run();
}

Segment segment_of(const Graph& graph, NodeId anchor, const ProductWork& work) {
  Segment segment{.axes = {{work.rows, false}, {work.features * std::ssize(work.sums), false}, {work.depth, true}},
                  .anchors = {{anchor}},
                  .form = Form::Product,
                  .siblings = graph[work.epilogue[work.sums[0]].node].operands[0]};
  std::set<NodeId> inner;
  for (const ValueId sum : work.sums) inner.insert(work.epilogue[sum].node);
  for (const ProductWork::Reduction& reduction : work.reductions) inner.insert(reduction.node);
  segment.inner = {inner.begin(), inner.end()};
  if (graph[anchor].kind == NodeKind::Scatter) segment.accesses.push_back({graph[anchor].operands[0], {}, false});
  const auto add_loads = [&](const Dataflow& flow) {
    for (const Flow& value : flow.values) {
      if (value.kind == FlowKind::Load && !inner.contains(value.node))
        segment.accesses.push_back({value.node, value.index, false});
    }
  };
  for (const ProductWork::Reduction& reduction : work.reductions) add_loads(reduction.terms);
  add_loads(work.input);
  for (const Dataflow& weight : work.weights) add_loads(weight);
  add_loads(work.epilogue);
  for (const Write& write : work.epilogue.writes) segment.accesses.push_back({anchor, write.offset, true});
  return segment;
}

}  // namespace nvfuser
