// Where one kernel could not read a reduction's operand in whole vectors, a first step sums down the columns of
// something that it can, and a small second step combines the columns.

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "graph/rewrites.h"
#include "graph/views.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// Rows of 16-bit elements are aligned in half a vector, and in a cache line, at these multiples.
constexpr int64_t kHalfVector = 4;
constexpr int64_t kLine = 64;

bool is_among(const Shape& axes, int64_t axis) { return std::ranges::count(axes, axis) != 0; }

/// Where `axes` stand once the `removed` ones are gone.
Shape renumbered(const Shape& axes, const Shape& removed) {
  Shape rest;
  for (const int64_t axis : axes) {
    if (!is_among(removed, axis))
      rest.push_back(axis - std::ranges::count_if(removed, [&](int64_t a) { return a < axis; }));
  }
  return rest;
}

/// An operand's axes, divided where memory first passes from reduced ones to kept ones or back.
struct Runs {
  bool starts_reduced = false;
  int64_t first_extent = 1;
  /// The reduced axes beyond the first run, innermost first.
  Shape outer;
  int64_t outer_extent = 1;
};

Runs runs_of(const Node& reduction, const Node& operand) {
  Shape order(operand.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int64_t axis) { return operand.shape[axis] == 1; });
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return operand.strides[axis]; });
  Runs runs{.starts_reduced = is_among(reduction.reduction().axes, order[0])};
  for (bool is_in_first = true; const int64_t axis : order) {
    const bool is_reduced = is_among(reduction.reduction().axes, axis);
    is_in_first &= is_reduced == runs.starts_reduced;
    if (is_in_first) runs.first_extent *= operand.shape[axis];
    if (is_in_first || !is_reduced) continue;
    runs.outer.push_back(axis);
    runs.outer_extent *= operand.shape[axis];
  }
  return runs;
}

/// For each node, whether a tensor that it streams skips memory between its rows.
std::vector<bool> gaps_in(const Graph& graph) {
  std::vector<bool> has_gaps;
  for (const Node& node : graph.nodes) {
    bool own = node.kind == NodeKind::Input && node.strides != dense_strides_like(node.shape, node.strides);
    for (const NodeId operand : node.is_always_anchor() ? std::span<const NodeId>() : node.operands) {
      const int64_t elements = graph[operand].elements();
      own |= elements > node.elements() || (elements == node.elements() && has_gaps[operand]);
    }
    has_gaps.push_back(own);
  }
  return has_gaps;
}

/// For each node, the most elements in anything that is computed from it element by element.
std::vector<int64_t> spreads_of(const Graph& graph) {
  std::vector<int64_t> spreads(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    if (graph[id].is_always_anchor()) continue;
    for (const NodeId operand : graph[id].operands)
      spreads[operand] = std::max({spreads[operand], spreads[id], graph[id].elements()});
  }
  return spreads;
}

/// For each node, whether a result that is computed from it element by element has another innermost axis than its
/// operands.
std::vector<bool> reorderings_of(const Graph& graph) {
  const auto innermost = [](const Node& node) {
    size_t axis = 0;
    while (axis < node.shape.size() && (node.shape[axis] == 1 || node.strides[axis] != 1)) ++axis;
    return axis;
  };
  std::vector<bool> is_reordered(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.is_always_anchor()) continue;
    const auto agrees = [&](NodeId operand) { return innermost(graph[operand]) == innermost(node); };
    const bool reorders = (node.op() || node.kind == NodeKind::Cast) && std::ranges::none_of(node.operands, agrees);
    for (const NodeId operand : node.operands)
      is_reordered[operand] = is_reordered[operand] || is_reordered[id] || reorders;
  }
  return is_reordered;
}

struct Steps {
  /// The axes of the first step.
  Shape outer;
  /// The first of them is cut in two, and an inner part of this extent is left for the second step.
  int64_t fold = 1;
  /// They are merged before that, and their last few rows, which fill no such part, also wait for the second step.
  bool leaves_rows = false;
};

/// The most elements that the graph has to store, but for the results of its reductions.
int64_t most_stored(const Graph& graph) {
  int64_t most = 0;
  for (const Output& output : graph.outputs) most = std::max(most, output.node ? graph[*output.node].elements() : 0);
  for (const Node& node : graph.nodes) {
    if (node.kind == NodeKind::Reduce || node.kind == NodeKind::Result || !node.is_always_anchor()) continue;
    for (const NodeId operand : node.operands)
      most = std::max(most, graph[operand].operands.empty() ? 0 : graph[operand].elements());
  }
  return most;
}

std::map<NodeId, Steps> choose_steps(const Graph& graph, int64_t least_elements) {
  const auto is_large = [&](const Node& node) {
    return node.kind == NodeKind::Reduce && graph[node.operands[0]].elements() >= least_elements;
  };
  if (std::ranges::none_of(graph.nodes, is_large)) return {};
  const std::vector<bool> has_gaps = gaps_in(graph);
  const std::vector<int64_t> spreads = spreads_of(graph);
  const int64_t stored = most_stored(graph);
  // A result that is spread over its operand again is better made in the kernel that uses it, and so are its siblings.
  std::set<std::pair<Shape, Shape>> spread;
  // That is, unless it is spread in another order: one kernel would then read or write scattered elements.
  std::set<std::pair<Shape, Shape>> reordered;
  const std::vector<bool> is_reordered = reorderings_of(graph);
  // The kernel that reduces rows of these lengths can keep partial sums of their columns, and so save a read.
  std::set<std::pair<Shape, int64_t>> along_rows;
  for (NodeId id = 0; const Node& node : graph.nodes) {
    if (const Runs runs = is_large(node) ? runs_of(node, graph[node.operands[0]]) : Runs(); runs.starts_reduced)
      along_rows.emplace(graph[node.operands[0]].shape, runs.first_extent);
    if (is_large(node) && spreads[id] >= graph[node.operands[0]].elements()) {
      spread.emplace(graph[node.operands[0]].shape, node.reduction().axes);
      if (is_reordered[id]) reordered.emplace(graph[node.operands[0]].shape, node.reduction().axes);
    }
    ++id;
  }
  std::map<NodeId, Steps> chosen;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!is_large(graph[id])) continue;
    const Node& operand = graph[graph[id].operands[0]];
    const Runs runs = runs_of(graph[id], operand);
    const bool is_scattered = runs.first_extent >= fitted::kShortestTransposed &&
                              reordered.contains({operand.shape, graph[id].reduction().axes});
    if (runs.outer_extent < (is_scattered ? fitted::kLeastReorderedRows : fitted::kLeastFirstStepRows)) continue;
    const int64_t innermost = operand.shape[runs.outer[0]];
    const bool is_odd = runs.first_extent % kHalfVector != 0;
    const int64_t for_one_block = std::gcd(innermost, ceil_pow2(ceil_div(runs.outer_extent, fitted::kFirstStepRows)));
    if (runs.starts_reduced) {
      const bool is_slow =
          is_scattered || runs.first_extent < fitted::kLongReducedRun ||
          (is_odd && runs.first_extent < fitted::kLongOddReducedRun && operand.elements() >= 4 * least_elements);
      if (is_slow) chosen[id] = {runs.outer, for_one_block};
    } else if (is_scattered) {
      if (for_one_block > 1) chosen[id] = {runs.outer, for_one_block};
    } else if (is_odd && !has_gaps[graph[id].operands[0]] && !along_rows.contains({operand.shape, runs.first_extent}) &&
               !spread.contains({operand.shape, graph[id].reduction().axes})) {
      const int64_t most = std::min(floor_pow2(runs.outer_extent / fitted::kLeastFirstStepRows),
                                    kLine / std::gcd(runs.first_extent, kLine));
      const int64_t fold = std::gcd(innermost, most);
      // A step over only some of the rows could not share its kernel with a store of them all.
      const bool may_leave_rows = runs.first_extent == graph[id].elements() && !graph[id].is_mean() &&
                                  stored < operand.elements() && most >= kHalfVector;
      if (fold < most && may_leave_rows) {
        chosen[id] = {runs.outer, most, true};
      } else if (fold * runs.first_extent % kHalfVector == 0) {
        chosen[id] = {runs.outer, fold};
      }
    }
  }
  return chosen;
}

class Splitter {
 public:
  explicit Splitter(Graph& graph) : graph_(graph) {}

  /// Makes `reduction` the second step.
  void split(Node& reduction, Steps steps) {
    if (steps.leaves_rows) return split_leaving_rows(reduction, steps);
    const Fold fold{steps.outer[0], steps.fold};
    const Shape unfolded = steps.outer;
    auto& [op, reduced] = reduction.as<attributes::Reduction>();
    if (fold.rows > 1) {
      for (Shape* axes : {&steps.outer, &reduced}) {
        for (int64_t& axis : *axes) axis += axis > fold.axis ? 1 : 0;
      }
      reduced.insert(std::ranges::upper_bound(reduced, fold.axis), fold.axis + 1);
    }
    std::ranges::sort(steps.outer);
    const std::optional<NodeId> squares = squares_about_own_means(reduction, unfolded, fold, steps.outer);
    reduction.operands = {squares ? *squares : reduce(*op, folded(reduction.operands[0], fold), steps.outer)};
    reduced = renumbered(reduced, steps.outer);
  }

 private:
  struct Fold {
    int64_t axis;
    int64_t rows;
  };

  void split_leaving_rows(Node& reduction, const Steps& steps) {
    auto& [op, reduced] = reduction.as<attributes::Reduction>();
    const Node operand = graph_[reduction.operands[0]];
    Shape order(steps.outer.rbegin(), steps.outer.rend());
    for (int64_t axis = 0; axis < std::ssize(operand.shape); ++axis) {
      if (!is_among(order, axis)) order.push_back(axis);
    }
    const int64_t rows = operand.elements() / reduction.elements();
    const int64_t whole = rows - rows % steps.fold;
    Shape shape = reduction.shape;
    Shape strides = without_axes(operand.strides, reduced);
    shape.insert(shape.begin(), rows);
    strides.insert(strides.begin(), operand.elements());
    const NodeId permuted = laid_out(add_permute(graph_, reduction.operands[0], order), Shape(order.size()));
    const NodeId merged = laid_out(add_reshape(graph_, permuted, shape), strides);
    const auto some_rows = [&](int64_t first, int64_t count) {
      shape[0] = count;
      IndexMap map{coordinates_of(shape)};
      if (first > 0) map.coordinates[0] += Number::dynamic(first);
      return laid_out(add_view(graph_, merged, shape, std::move(map)), strides);
    };
    NodeId left = reduce(*op, folded(some_rows(0, whole), {0, steps.fold}), {0});
    if (whole < rows) left = laid_out(add_cat(graph_, std::array{left, some_rows(whole, rows - whole)}, 0), strides);
    reduction.operands = {left};
    reduced = {0};
  }

  /// Sees each `fold.rows` rows as one long row.
  NodeId folded(NodeId x, Fold fold) {
    if (fold.rows == 1) return x;
    const auto [entry, is_new] = folds_.try_emplace({x, fold.axis, fold.rows});
    if (!is_new) return entry->second;
    Shape shape = graph_[x].shape;
    Shape strides = graph_[x].strides;
    shape[fold.axis] /= fold.rows;
    shape.insert(shape.begin() + fold.axis + 1, fold.rows);
    strides.insert(strides.begin() + fold.axis, strides[fold.axis] * fold.rows);
    return entry->second = laid_out(add_reshape(graph_, x, shape), strides);
  }

  /// For a variance, each column's squares about its own mean, which need not wait for the other columns':
  /// sum((x - mean)^2) = sum((x - own)^2) + count * (own - mean)^2.
  std::optional<NodeId> squares_about_own_means(const Node& reduction, const Shape& unfolded, Fold fold,
                                                const Shape& outer) {
    const Node square = graph_[reduction.operands[0]];
    if (!reduction.reduces_by("sum") || kindOf(reduction.dtype) != TypeKind::Floating) return std::nullopt;
    if (name_of(square) != "mul" || square.operands[0] != square.operands[1]) return std::nullopt;
    const Node distance = graph_[square.operands[0]];
    if (name_of(distance) != "sub" || graph_[distance.operands[0]].shape != square.shape) return std::nullopt;
    const NodeId x = folded(distance.operands[0], fold);
    const std::optional<NodeId> first = first_step_of_mean(distance.operands[1], unfolded);
    if (!first || graph_[*first].operands[0] != x || graph_[*first].reduction().axes != outer) return std::nullopt;

    const Shape shape = graph_[*first].shape;
    const int64_t rows = square.elements() / product(shape);
    const NodeId count =
        graph_.add(constant_node(square.dtype, {}, convertValue(static_cast<double>(rows), square.dtype), true));
    const NodeId own = graph_[*first].is_mean() ? *first : apply("div", *first, count);
    const std::vector<Index> in_column = without_axes(coordinates_of(graph_[x].shape), outer);
    std::vector<Index> at_first_row = coordinates_of(shape);
    for (const int64_t axis : outer) at_first_row.insert(at_first_row.begin() + axis, 0);
    const Node whole = graph_[x];
    const NodeId near = apply("sub", x, laid_out(add_view(graph_, own, whole.shape, {in_column}), whole.strides));
    const NodeId near_square = apply("mul", near, near);
    graph_.nodes[near_square].as<attributes::Elementwise>().stays_unrounded = square.stays_unrounded();
    const NodeId squares = reduce(*reduction.reduction().op, near_square, outer);
    const NodeId mean = add_view(graph_, folded(distance.operands[1], fold), shape, {at_first_row});
    const NodeId gap = apply("sub", own, laid_out(mean, graph_[own].strides));
    return apply("add", squares, apply("mul", apply("mul", gap, gap), count));
  }

  /// The first step of `centre`, if that is a mean or a scaled sum in two steps, and is constant along `outer`.
  std::optional<NodeId> first_step_of_mean(NodeId centre, const Shape& outer) const {
    if (graph_[centre].shape.empty()) return std::nullopt;
    std::vector<Index> coordinates = coordinates_of(graph_[centre].shape);
    for (; graph_[centre].maps().size() == 1; centre = graph_[centre].operands[0])
      coordinates = substitute(graph_[centre].maps()[0].coordinates, at_coordinates(coordinates));
    for (const int64_t axis : outer) {
      if (std::ranges::any_of(coordinates, [&](const Index& each) { return each.mentions(Symbol::coordinate(axis)); }))
        return std::nullopt;
    }
    NodeId total = centre;
    if (!graph_[centre].is_mean()) {
      const auto scales = [&](std::string_view op) { return graph_[centre].computes(op); };
      if (!scales("div") && !scales("truediv") && !scales("mul")) return std::nullopt;
      total = graph_[centre].operands[0];
      while (graph_[total].maps().size() == 1) total = graph_[total].operands[0];
      if (!graph_[total].reduces_by("sum")) return std::nullopt;
    }
    const NodeId first = graph_[total].operands[0];
    return first_steps_.contains(first) ? std::optional(first) : std::nullopt;
  }

  NodeId laid_out(NodeId id, const Shape& like) {
    graph_.nodes[id].strides = dense_strides_like(graph_[id].shape, like);
    return id;
  }

  /// The result is shaped and laid out like `first`.
  NodeId apply(std::string_view op, NodeId first, NodeId second) {
    return graph_.add({.kind = NodeKind::Elementwise,
                       .dtype = graph_[first].dtype,
                       .shape = graph_[first].shape,
                       .operands = {first, second},
                       .attributes = attributes::Elementwise{&op_named(op)},
                       .strides = dense_strides_like(graph_[first].shape, graph_[first].strides)});
  }

  NodeId reduce(const ReductionOp& op, NodeId operand, const Shape& axes) {
    const NodeId id = graph_.add({.kind = NodeKind::Reduce,
                                  .dtype = graph_[operand].dtype,
                                  .shape = without_axes(graph_[operand].shape, axes),
                                  .operands = {operand},
                                  .attributes = attributes::Reduction{&op, axes}});
    first_steps_.insert(id);
    return laid_out(id, without_axes(graph_[operand].strides, axes));
  }

  Graph& graph_;
  std::map<std::tuple<NodeId, int64_t, int64_t>, NodeId> folds_;
  std::set<NodeId> first_steps_;
};

}  // namespace

Graph reduce_in_two_steps(Graph old, int64_t sm_count) {
  const std::map<NodeId, Steps> chosen = choose_steps(old, fitted::kLeastTwoStepElements * sm_count);
  if (chosen.empty()) return old;
  std::optional<Splitter> splitter;
  return remove_dead_nodes(transform_nodes(std::move(old), [&](Graph& graph, NodeId id, Node& node) {
    if (!splitter) splitter.emplace(graph);
    if (const auto found = chosen.find(id); found != chosen.end()) splitter->split(node, found->second);
  }));
}

}  // namespace nvfuser
