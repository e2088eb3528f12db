#include "partition/matmul_partials.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "graph/views.h"
#include "partition/matmul_space.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// It judges nodes by their numbers in the old graph, and builds on their numbers in the new one.
class Splitter {
 public:
  Splitter(const Graph& graph, int32_t kernel, bool picks) : old_(graph), kernel_(kernel), picks_(picks) {
    // Reductions that a warp has whole may lead to others.
    standings_ = standings_towards(old_, kernel);
    for (NodeId id = 0; id < old_.size(); ++id) {
      if (old_[id].kind != NodeKind::Reduce || old_[id].is_mean() || old_[id].matmul_kernel >= 0) continue;
      const std::optional<MatmulSides> sides = sides_inside(old_[id].operands[0]);
      if (!sides || sides->span_within_warp(old_[id].reduction().axes) == 0) continue;
      old_.nodes[id].matmul_kernel = kernel;
      standings_ = standings_towards(old_, kernel);
    }
  }

  Graph run(Graph graph) && {
    return transform_nodes(std::move(graph), [&](Graph& made, NodeId id, Node& node) {
      made_ = &made;
      if (node.kind == NodeKind::Reduce && !node.is_mean() && old_[id].matmul_kernel < 0) split(id, node);
      if (node.kind == NodeKind::Gather && picks_ && standings_[old_[id].operands[0]] != Standing::Before &&
          standings_[old_[id].operands[1]] == Standing::Before &&
          node.shape[node.as<attributes::Indexed>().axis] == 1) {
        picked_.clear();
        become(node, "set", picked(old_[id].operands[0], node, 0));
      }
      renamed_.push_back(made.size());
    });
  }

 private:
  std::optional<MatmulSides> sides_inside(NodeId id) const {
    const bool is_inside = standings_[id] == Standing::Inside && !old_[id].has(Trait::EndsKernel);
    return is_inside ? sides_of(old_, kernel_, id) : std::nullopt;
  }

  NodeId add(Node node) {
    node.strides = row_major_strides(node.shape);
    return made_->add(std::move(node));
  }

  static void become(Node& node, std::string_view copy, NodeId value) {
    node.kind = NodeKind::Elementwise;
    node.attributes = attributes::Elementwise{&op_named(copy)};
    node.operands = {value};
  }

  /// A Reduce must combine several elements, or any kernel that it joined would combine its own reduced axes for it.
  NodeId only_partials(NodeId partials, const Shape& axes) {
    const NodeId id = add_squeeze(*made_, partials, axes);
    made_->nodes[id].strides = row_major_strides((*made_)[id].shape);
    return id;
  }

  NodeId apply(const ElementwiseOp& op, std::vector<NodeId> operands) {
    const Node& model = (*made_)[operands[op.result == Result::Selected ? 1 : 0]];
    return add(elementwise_node(op, model.dtype, model.shape, std::move(operands)));
  }

  NodeId view(NodeId id, const Shape& shape, std::vector<Index> coordinates) {
    return add({NodeKind::View, (*made_)[id].dtype, shape, {id}, attributes::View{{{std::move(coordinates)}}}});
  }

  NodeId partial(const ReductionOp& op, NodeId terms, Shape axes, int64_t blocks) {
    std::ranges::sort(axes);
    const auto [entry, is_new] = partials_.try_emplace({&op, terms, axes});
    if (!is_new) return entry->second;
    Shape shape = without_axes((*made_)[terms].shape, axes);
    shape.insert(shape.begin(), blocks);
    return entry->second =
               add({NodeKind::Partial, (*made_)[terms].dtype, shape, {terms}, attributes::Reduction{&op, axes}});
  }

  NodeId padded(const ReductionOp& op, NodeId terms, const MatmulSides& sides) {
    const DataType dtype = (*made_)[terms].dtype;
    const int64_t axis = sides.columns[0];
    Shape shape = sides.shape;
    shape[axis] += sides.padding;
    const std::vector<Index> at = coordinates_of(shape);
    const NodeId id = add_filled_view(*made_, terms, add(constant_node(dtype, {}, op.identity_in(dtype))), shape,
                                      {at, Condition::below(at[axis], Number::dynamic(sides.shape[axis]))});
    made_->nodes[id].strides = row_major_strides(shape);
    return id;
  }

  NodeId along_rows(const ReductionOp& op, NodeId terms, const MatmulSides& sides) {
    if (sides.padding > 0) {
      const auto [entry, is_new] = padded_.try_emplace({&op, terms});
      if (is_new) entry->second = padded(op, terms, sides);
      terms = entry->second;
    }
    return partial(op, terms, sides.columns,
                   ceil_div(sides.column_count() + sides.padding, fitted::kRowPartialColumns));
  }

  void split(NodeId id, Node& node) {
    Shape& axes = node.as<attributes::Reduction>().axes;
    const std::optional<MatmulSides> sides = sides_inside(old_[id].operands[0]);
    NodeId first_step = -1;
    if (!sides) {
      first_step = partial_exponentials(id);
    } else if (!sides->columns.empty() && includes_all(axes, sides->columns)) {
      first_step = along_rows(*node.reduction().op, node.operands[0], *sides);
    } else if (!sides->rows.empty() && !sides->columns.empty() && sides->padding == 0 &&
               includes_all(axes, sides->rows)) {
      const auto& matmul = old_[anchors_of_matmul(old_, kernel_)[0]].as<attributes::Matmul>();
      first_step = partial(*node.reduction().op, node.operands[0], sides->rows,
                           matmul.batch * ceil_div(matmul.rows, fitted::kColumnPartialRows));
    }
    if (first_step < 0) return;
    const Shape done = sides ? (*made_)[first_step].reduction().axes : axes;
    Shape left = {0};
    for (const int64_t axis : axes) {
      if (std::ranges::count(done, axis) == 0)
        left.push_back(1 + axis - (std::ranges::lower_bound(done, axis) - done.begin()));
    }
    if ((*made_)[first_step].elements() == node.elements()) {
      // Scatters have been given their memory on the understanding that this node is stored.
      const bool scatters = std::ranges::count(old_.nodes, NodeKind::Scatter, &Node::kind) != 0;
      return become(node, scatters ? "segment_set" : "set", only_partials(first_step, left));
    }
    node.operands = {first_step};
    axes = std::move(left);
  }

  /// A sum of exp(x - c) along a row, where c is known only later, as a maximum is. Each stretch of the row sums
  /// exp(x - m) for its own maximum m, and this returns those sums times exp(m - c), or else -1.
  NodeId partial_exponentials(NodeId sum) {
    const Node& term = old_[old_[sum].operands[0]];
    if (!old_[sum].reduces_by("sum") || term.dtype != DataType::Float || !term.computes("exp")) return -1;
    const Node& difference = old_[term.operands[0]];
    if (!difference.computes("sub")) return -1;
    const std::optional<MatmulSides> sides = sides_inside(difference.operands[0]);
    if (!sides || sides->columns.size() != 1 || sides->columns != old_[sum].reduction().axes) return -1;
    const int64_t axis = sides->columns[0];
    const Reach shift = through_views(old_, difference.operands[1]).back();
    if (std::ranges::any_of(shift.coordinates, [&](const Index& at) { return at.mentions(Symbol::coordinate(axis)); }))
      return -1;

    const NodeId x = renamed_[difference.operands[0]];
    const NodeId largest = along_rows(reduction_named("max"), x, *sides);
    const Shape shape = (*made_)[largest].shape;
    std::vector<Index> own_stretch = coordinates_of(sides->shape);
    own_stretch.insert(own_stretch.begin(), own_stretch[axis] / fitted::kRowPartialColumns);
    NodeId finite = view(largest, sides->shape, without_axes(std::move(own_stretch), {axis + 1}));
    // An infinite maximum would make NaN of a stretch that is wholly masked.
    constexpr double kLargest = std::numeric_limits<float>::max();
    finite = apply(op_named("maximum"), {finite, add(constant_node(DataType::Float, {}, -kLargest))});
    finite = apply(op_named("minimum"), {finite, add(constant_node(DataType::Float, {}, kLargest))});
    const NodeId sums =
        along_rows(reduction_named("sum"), apply(*term.op(), {apply(*difference.op(), {x, finite})}), *sides);

    std::vector<Index> in_x = without_axes(coordinates_of(shape), {0});
    in_x.insert(in_x.begin() + axis, 0);
    const NodeId spread = view(renamed_[shift.node], shape, substitute(shift.coordinates, at_coordinates(in_x)));
    return apply(op_named("mul"), {sums, apply(*term.op(), {apply(*difference.op(), {largest, spread})})});
  }

  /// What `gather` would take from this node. The gather moves down through pointwise work, to what the kernel has.
  NodeId picked(NodeId id, const Node& gather, int64_t steps) {
    const Node& node = old_[id];
    if (node.shape.empty()) return renamed_[id];
    const int64_t axis = gather.as<attributes::Indexed>().axis;
    const std::optional<MatmulSides> sides = sides_inside(id);
    if (sides && sides->columns == Shape{axis} && kindOf(node.dtype) == TypeKind::Floating &&
        without_axes(node.shape, {axis}) == without_axes(gather.shape, {axis}))
      return picked_by_tiles(renamed_[id], gather, *sides);
    const bool is_pointwise = (node.op() || node.kind == NodeKind::Cast) && !node.has(Trait::EndsKernel);
    // An output is stored anyway, and a scatter may since have overwritten what it was made from.
    const bool is_output = std::ranges::count(old_.outputs, id, &Output::node) != 0;
    if (standings_[id] != Standing::After || !is_pointwise || is_output || steps == fitted::kMostEpilogueValues)
      return add({NodeKind::Gather, node.dtype, gather.shape, {renamed_[id], gather.operands[1]}, gather.attributes});
    std::vector<NodeId> operands;
    for (const NodeId operand : node.operands) {
      if (!picked_.contains(operand)) picked_[operand] = picked(operand, gather, steps + 1);
      operands.push_back(picked_[operand]);
    }
    return add({node.kind, node.dtype, gather.shape, std::move(operands), node.attributes});
  }

  /// It is the largest of a row in which every other element is the lowest value. An earlier kernel checks the index.
  NodeId picked_by_tiles(NodeId x, const Node& gather, const MatmulSides& sides) {
    const int64_t axis = sides.columns[0];
    std::vector<Index> at = coordinates_of(sides.shape);
    const NodeId column = view(add({NodeKind::Position, DataType::Int, {sides.shape[axis]}}), sides.shape, {at[axis]});
    const NodeId checked =
        add({NodeKind::Gather, DataType::Int, gather.shape, {column, gather.operands[1]}, gather.attributes});
    at[axis] = 0;
    const NodeId wanted = view(apply(op_named("segment_set"), {checked}), sides.shape, at);
    const NodeId is_wanted = add(elementwise_node(op_named("eq"), DataType::Bool, sides.shape, {column, wanted}));
    const ReductionOp& largest = reduction_named("max");
    const DataType dtype = (*made_)[x].dtype;
    const DataType wide = isNarrowFloat(dtype) ? DataType::Float : dtype;
    const NodeId terms = apply(op_named("where"), {is_wanted, add({NodeKind::Cast, wide, sides.shape, {x}}),
                                                   add(constant_node(wide, {}, largest.identity_in(wide)))});
    const Shape rows = without_axes(sides.shape, {axis});
    const NodeId partials = along_rows(largest, terms, sides);
    const NodeId found = (*made_)[partials].shape[0] == 1
                             ? only_partials(partials, {0})
                             : add({NodeKind::Reduce, wide, rows, {partials}, attributes::Reduction{&largest, {0}}});
    return view(add({NodeKind::Cast, dtype, rows, {found}}), gather.shape,
                without_axes(coordinates_of(gather.shape), {axis}));
  }

  Graph old_;
  int32_t kernel_;
  bool picks_;
  std::vector<Standing> standings_;
  Graph* made_ = nullptr;
  std::vector<NodeId> renamed_;
  std::map<std::tuple<const ReductionOp*, NodeId, Shape>, NodeId> partials_;
  std::map<std::pair<const ReductionOp*, NodeId>, NodeId> padded_;
  /// These are for the gather at hand.
  std::map<NodeId, NodeId> picked_;
};

}  // namespace

Graph with_matmul_partials(const Graph& graph, int32_t kernel, bool picks) {
  return Splitter(graph, kernel, picks).run(graph);
}

}  // namespace nvfuser
