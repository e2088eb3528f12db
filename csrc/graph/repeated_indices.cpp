// Threads reach a repeated index in any order, so a plain store keeps any one of its values and a float atomic rounds
// differently on each run. These rewrites first combine the values of each index in a way that no order can change.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <unordered_map>
#include <utility>

#include "graph/composites.h"
#include "graph/rewrites.h"
#include "graph/views.h"

namespace nvfuser {
namespace {

/// Up to this many comparisons, one reduction is quicker than the several launches that atomics take.
constexpr double kMostComparisons = 1 << 24;
/// Atomics on so few rows would queue up, so each row is a reduction whatever its length.
constexpr int64_t kFewTargets = 4;
/// An accumulator gets about this many, if the indices are spread evenly. Real ones are not, so it is well below a
/// queue that would show.
constexpr int64_t kAtomicsOnAddress = 128;

/// The axes along which the elements of nodes may differ.
class VaryingAxes {
 public:
  explicit VaryingAxes(const Graph& graph) : graph_(graph) {}

  const std::vector<bool>& of(NodeId id) {
    if (const auto found = known_.find(id); found != known_.end()) return found->second;
    const Node& node = graph_[id];
    std::vector<bool> varies(node.shape.size());
    for (size_t axis = 0; axis < varies.size(); ++axis) varies[axis] = varies_along(node, axis);
    return known_[id] = std::move(varies);
  }

 private:
  bool varies_along(const Node& node, size_t axis) {
    if (node.kind == NodeKind::Input) return node.strides[axis] != 0;
    if (node.kind == NodeKind::Constant) return false;
    if (node.kind == NodeKind::Elementwise || node.kind == NodeKind::Cast)
      return std::ranges::any_of(node.operands, [&](NodeId id) { return !graph_[id].shape.empty() && of(id)[axis]; });
    if (!is_plain_view(node)) return true;
    for (size_t inner = 0; const Index& coordinate : node.maps()[0].coordinates) {
      if (of(node.operands[0])[inner++] && coordinate.mentions(Symbol::coordinate(axis))) return true;
    }
    return false;
  }

  const Graph& graph_;
  std::unordered_map<NodeId, std::vector<bool>> known_;
};

/// Values are combined in targets. Those are the base's own positions if it has no more of them than the source has,
/// and otherwise the source's, so that the work stays in proportion to what is written.
class Settler {
 public:
  Settler(Graph& graph, const Node& scatter)
      : graph_(graph),
        base_(scatter.operands[0]),
        source_(scatter.operands[1]),
        axis_(scatter.as<attributes::Scatter>().axis),
        extent_(scatter.as<attributes::Scatter>().extent),
        shape_(graph[source_].shape),
        count_(shape_[axis_]),
        distinct_(shape_) {
    const std::vector<bool> varies = VaryingAxes(graph).of(scatter.operands[2]);
    for (int64_t other = 0; other < std::ssize(shape_); ++other) {
      if (other != axis_ && !varies[other]) distinct_[other] = 1;
    }
    // Reading each position's own number checks the index, which a comparison alone would not.
    key_ = gather(positions(resized(distinct_, extent_)), corner(scatter.operands[2], distinct_));
  }

  /// Makes each element of the source the last one that has its index, which is what a serial loop would leave.
  void keep_last(Node& scatter) {
    const NodeId last = by_source(combined(reduction_named("max"), positions(distinct_)));
    scatter.operands[1] = gather(source_, last);
  }

  /// Makes the scatter store finished sums, which are equal wherever the index is.
  void store_sums(Node& scatter, bool is_reproducible) {
    const DataType dtype = scatter.dtype;
    const bool is_float = kindOf(dtype) == TypeKind::Floating;
    const DataType wide = is_float ? computeType(dtype) : dataTypeSize(dtype) < 8 ? DataType::Int32 : DataType::Int;
    const NodeId terms = cast(source_, wide);
    const NodeId sums =
        is_float && is_reproducible && !compares(shape_) ? exact_sums(terms) : combined(reduction_named("sum"), terms);
    const NodeId reachable = corner(base_, resized(shape_, extent_));
    const NodeId old = cast(targets_are_in_base() ? reachable : gather(reachable, key_), wide);
    // An element that nothing is added to keeps the sign of its zero.
    const NodeId fresh = where(test("eq", {sums, number(0, wide)}), old, apply("add", {old, sums}));
    scatter.operands[1] = cast(fresh, dtype);
    auto& how = scatter.as<attributes::Scatter>();
    how.combiner = nullptr;
    if (!targets_are_in_base()) return;
    how = {.place = coordinates_of(graph_[sums].shape)};
    scatter.operands.pop_back();
  }

 private:
  bool targets_are_in_base() const { return extent_ <= count_; }
  int64_t targets() const { return std::min(extent_, count_); }

  /// Whether values of this shape are combined by a masked reduction, whose order is fixed, and not by atomics.
  bool compares(const Shape& shape) const {
    return targets() <= kFewTargets ||
           static_cast<double>(targets()) * static_cast<double>(product(shape)) <= kMostComparisons;
  }

  /// For each target, the combination of the values that have its index.
  NodeId combined(const ReductionOp& op, NodeId values) {
    const Shape shape = graph_[values].shape;
    const NodeId identity = graph_.add(constant_node(graph_[values].dtype, {}, op.identity_in(graph_[values].dtype)));
    if (!compares(shape)) {
      const NodeId results = by_atomics(op, values, identity);
      return targets_are_in_base() ? results : gather(results, slots());
    }
    Shape pairs = shape;
    pairs.insert(pairs.begin() + axis_, targets());
    const auto paired = [&](NodeId x, int64_t new_axis) {
      Shape is_new(pairs.size());
      is_new[new_axis] = 1;
      return expanded(add_broadcast(graph_, x, is_new), pairs);
    };
    const NodeId own = targets_are_in_base() ? positions(resized(shape, extent_)) : key_;
    const NodeId matches = test("eq", {paired(own, axis_ + 1), paired(key_, axis_)});
    // Every target reads all the values, so they are computed once beforehand.
    if (targets() > kFewTargets && graph_[values].kind != NodeKind::View)
      values = graph_.add_copy(values, "segment_set");
    return add_reduce(graph_, op, where(matches, paired(values, axis_), identity), {axis_ + 1});
  }

  /// Atomics on one address take turns. So where many values meet in each target, they go round several copies of the
  /// accumulators, which a reduction then combines.
  NodeId by_atomics(const ReductionOp& op, NodeId values, NodeId identity) {
    Shape shape = graph_[values].shape;
    const int64_t copies = floor_pow2(std::max<int64_t>(count_ / targets() / kAtomicsOnAddress, 1));
    const auto size = [&](int64_t value) { return graph_.add(constant_node(DataType::Int, {}, value, true)); };
    NodeId places = slots();
    if (copies > 1) {
      const NodeId copy = apply("bitwise_and", {positions(distinct_), size(copies - 1)});
      places = apply("add", {places, apply("mul", {copy, size(targets())})});
    }
    const NodeId start = expanded(identity, resized(shape, copies * targets()));
    const NodeId results = add_scatter(graph_, start, axis_, expanded(places, shape), values, &op);
    if (copies == 1) return results;
    shape[axis_] = targets();
    shape.insert(shape.begin() + axis_, copies);
    return add_reduce(graph_, op, add_reshape(graph_, results, shape), {axis_});
  }

  /// The accumulator that each element of the source goes to. Any one position with the same index serves for it.
  NodeId slots() {
    if (targets_are_in_base()) return key_;
    if (slots_) return *slots_;  // another scatter might choose other positions
    const NodeId start = expanded(number(0, DataType::Int), resized(distinct_, extent_));
    return slots_.emplace(gather(add_scatter(graph_, start, axis_, key_, positions(distinct_)), key_));
  }

  NodeId by_source(NodeId by_target) { return targets_are_in_base() ? gather(by_target, key_) : by_target; }

  /// Rounds the terms of each sum to a grid on which doubles add without error, and so in any order. Adding and then
  /// subtracting a large number does that. What it takes off goes to a finer grid, until too little is left to matter.
  NodeId exact_sums(NodeId terms) {
    constexpr DataType kDouble = DataType::Double;
    const DataType dtype = graph_[terms].dtype;
    const int headroom = 2 + std::bit_width(static_cast<uint64_t>(count_ - 1));
    const int bits_per_grid = std::numeric_limits<double>::digits - 1 - headroom;
    const int bits_wanted =
        4 + (dtype == kDouble ? std::numeric_limits<double>::digits : std::numeric_limits<float>::digits);
    const auto times = [&](NodeId x, int exponent) {
      return apply("mul", {x, graph_.add(constant_node(kDouble, {}, std::ldexp(1.0, exponent), true))});
    };
    const NodeId peaks = combined(reduction_named("max"), apply("abs", {terms}));
    // The large number must not overflow, so huge doubles are summed at a smaller scale.
    const auto rescaled = [&](NodeId x, NodeId peak, int exponent) {
      return dtype == kDouble ? where(test("gt", {peak, number(0x1p900, kDouble)}), times(x, exponent), x) : x;
    };
    const NodeId peak = cast(by_source(peaks), kDouble);
    const NodeId zero = number(0, kDouble);
    // With an infinity or a NaN among the terms, every order gives the same sum anyway.
    const NodeId is_finite = test("isfinite", {peak});
    NodeId large = where(is_finite, times(rescaled(peak, peak, -100), headroom), zero);
    NodeId rest = rescaled(cast(terms, kDouble), peak, -100);
    std::optional<NodeId> total;
    for (int bits = 0; !total || bits < bits_wanted; bits += bits_per_grid) {
      const NodeId rounded = apply("sub", {apply("add", {rest, large}), large});
      const NodeId sums = combined(reduction_named("sum"), rounded);
      total = total ? apply("add", {*total, sums}) : sums;
      rest = where(is_finite, apply("sub", {rest, rounded}), zero);
      large = times(large, -bits_per_grid);
    }
    return cast(rescaled(*total, peaks, 100), dtype);
  }

  Shape resized(Shape shape, int64_t size) const {
    shape[axis_] = size;
    return shape;
  }

  /// Each element's coordinate on the axis.
  NodeId positions(const Shape& shape) {
    const NodeId line = graph_.add({.kind = NodeKind::Position, .dtype = DataType::Int, .shape = {shape[axis_]}});
    return add_view(graph_, line, shape, {{coordinates_of(shape)[axis_]}});
  }

  /// The first elements along each axis.
  NodeId corner(NodeId x, const Shape& shape) { return add_view(graph_, x, shape, {coordinates_of(shape)}); }
  NodeId expanded(NodeId x, const Shape& shape) { return add_expand(graph_, "scatter", x, shape); }

  NodeId gather(NodeId x, NodeId index) {
    return add_gather(graph_, "scatter", x, axis_, expanded(index, resized(graph_[x].shape, count_)));
  }

  NodeId number(double value, DataType dtype) {
    return graph_.add(constant_node(dtype, {}, convertValue(value, dtype)));
  }

  NodeId cast(NodeId x, DataType dtype) {
    return graph_[x].dtype == dtype ? x : graph_.add({NodeKind::Cast, dtype, graph_[x].shape, {x}});
  }

  /// The first operand has the result's shape.
  NodeId elementwise(std::string_view op, DataType dtype, const std::vector<NodeId>& operands) {
    return graph_.add(elementwise_node(op_named(op), dtype, graph_[operands[0]].shape, operands));
  }
  NodeId apply(std::string_view op, const std::vector<NodeId>& operands) {
    return elementwise(op, graph_[operands[0]].dtype, operands);
  }
  NodeId test(std::string_view op, const std::vector<NodeId>& operands) {
    return elementwise(op, DataType::Bool, operands);
  }
  NodeId where(NodeId condition, NodeId a, NodeId b) {
    return elementwise("where", graph_[a].dtype, {condition, a, b});
  }

  Graph& graph_;
  NodeId base_;
  NodeId source_;
  int64_t axis_;
  int64_t extent_;
  Shape shape_;
  int64_t count_;
  /// The source's shape, but with size 1 on the other axes that the index only repeats along.
  Shape distinct_;
  /// The index, checked, in that shape.
  NodeId key_ = -1;
  std::optional<NodeId> slots_;
};

bool has_atomic_add(DataType dtype) {
  return dtype == DataType::Float || dtype == DataType::Double || dtype == DataType::Int32 || dtype == DataType::Int;
}

}  // namespace

Graph settle_repeated_indices(Graph old, bool is_deterministic) {
  return transform_nodes(std::move(old), [&](Graph& graph, NodeId, Node& node) {
    if (node.kind != NodeKind::Scatter || node.operands.size() < 3) return;
    auto& how = node.as<attributes::Scatter>();
    const bool may_repeat = graph[node.operands[1]].shape[how.axis] > 1;
    const bool is_reproducible = (std::exchange(how.is_reproducible, false) || is_deterministic) && may_repeat;
    if (!how.combiner) {
      if (is_reproducible) Settler(graph, node).keep_last(node);
    } else if (!has_atomic_add(node.dtype) || (is_reproducible && kindOf(node.dtype) == TypeKind::Floating)) {
      Settler(graph, node).store_sums(node, is_reproducible);
    }
  });
}

}  // namespace nvfuser
