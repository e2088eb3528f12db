#include "partition/segment.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <tuple>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

bool is_branch(const Flow& value) { return value.kind == FlowKind::Choose || value.kind == FlowKind::CheckedIndex; }

Symbol axis_name(size_t axis) { return Symbol::coordinate(axis, Segment::kAxisPrefix); }

Index axis_symbol(size_t axis, int64_t extent) { return Index::counter(axis_name(axis), extent); }

void substitute_axes(Segment& segment, const Substitution& replacements) {
  const auto replace = [&](Index& index) {
    const auto is_mentioned = [&](const auto& replacement) { return index.mentions(replacement.first); };
    if (!index.is_affine() || std::ranges::any_of(replacements, is_mentioned)) index = index.substitute(replacements);
  };
  for (Anchor& anchor : segment.anchors) std::ranges::for_each(anchor.coordinates, replace);
  for (Access& access : segment.accesses) replace(access.offset);
}

/// One axis's share of an offset.
struct Stride {
  size_t axis;
  int64_t step;
};

SmallVector<Stride, 4> strides_in(const Index& offset) {
  SmallVector<Stride, 4> strides;
  for (const auto& [atom, scale] : offset.terms()) {
    if (const auto axis = Segment::axis_of(*atom); axis && scale.value > 0) strides.push_back({*axis, scale.value});
  }
  return strides;
}

/// Splits an axis in two where its stride reaches `boundary`, if it does so evenly. The inner part goes last.
bool split_at(Segment& segment, Stride stride, int64_t boundary) {
  const Axis whole = segment.axes[stride.axis];
  const int64_t inner = boundary / stride.step;
  if (boundary % stride.step != 0 || inner <= 1 || inner >= whole.extent || whole.extent % inner != 0) return false;
  segment.axes[stride.axis].extent /= inner;
  segment.axes[stride.axis].vector_step *= inner;
  segment.axes.push_back({inner, whole.is_reduced, whole.vector_step});
  const Index outer_part = axis_symbol(stride.axis, whole.extent / inner) * Number::dynamic(inner);
  substitute_axes(segment, {{axis_name(stride.axis), outer_part + axis_symbol(segment.axes.size() - 1, inner)}});
  return true;
}

/// Makes one split that turns a reshape's division or remainder into an axis.
bool split_for_reshape(Segment& segment) {
  for (const Access& access : segment.accesses) {
    for (const Term& term : access.offset.terms()) {
      const Atom& digit = *term.atom;
      for (const Stride stride : strides_in(digit.of)) {
        for (const int64_t boundary : {digit.divisor.value, digit.divisor.value * digit.modulus.value}) {
          if (split_at(segment, stride, boundary)) return true;
        }
      }
    }
  }
  return false;
}

/// Whether the axes that lie within a vector fill one between them, and it runs along the rows of any reductions.
bool has_one_vector(const Graph& graph, const Segment& segment) {
  std::vector<Axis> within = segment.axes;
  std::erase_if(within, [](const Axis& axis) { return axis.vector_step == 0; });
  if (within.empty()) return true;
  std::ranges::sort(within, {}, &Axis::vector_step);
  const bool reduces = std::ranges::any_of(segment.axes, &Axis::is_reduced);
  for (int64_t step = 1; const Axis& axis : within) {
    if (axis.vector_step != step || axis.is_reduced != reduces) return false;
    step *= axis.extent;
  }
  return std::ranges::none_of(segment.anchors, [&](const Anchor& anchor) {
    return graph[anchor.node].kind == NodeKind::Scan || graph[anchor.node].kind == NodeKind::Partial;
  });
}

/// Two segments side by side, whose axes become one wherever they step alike through a tensor that both touch.
class Overlay {
 public:
  Overlay(const Segment& first, Segment second) : joint_(first), first_accesses_(first.accesses.size()) {
    Substitution renamed;
    renamed.reserve(second.axes.size());
    roles_.reserve(first.axes.size() + second.axes.size());
    for (const Axis& axis : first.axes) roles_.push_back({role_of(axis), Role::Absent});
    for (size_t i = 0; i < second.axes.size(); ++i) {
      renamed.emplace_back(axis_name(i), axis_symbol(joint_.axes.size(), second.axes[i].extent));
      joint_.axes.push_back(second.axes[i]);
      roles_.push_back({Role::Absent, role_of(second.axes[i])});
    }
    substitute_axes(second, renamed);
    std::ranges::move(second.anchors, std::back_inserter(joint_.anchors));
    joint_.accesses.reserve(first.accesses.size() + second.accesses.size());
    std::ranges::move(second.accesses, std::back_inserter(joint_.accesses));
    joint_.size += second.size;
  }

  std::variant<Segment, Obstacle> merged(const Graph& graph) && {
    for (const auto& [a, b] : shared_accesses(graph)) {
      while (align_once(a, b)) {
      }
    }
    const std::vector<size_t> only_first = axes_only_in(0);
    const std::vector<size_t> only_second = axes_only_in(1);
    // Axes that no shared tensor ties together pair off in order, if there is one of them or nothing is shared.
    if (only_first.size() == only_second.size() && (only_first.size() == 1 || 2 * only_first.size() == roles_.size())) {
      for (size_t i = 0; i < only_first.size(); ++i) unify(only_first[i], only_second[i]);
    }
    if (!roles_agree()) return Obstacle::UnlikeSpaces;
    if (const std::optional<Obstacle> obstacle = obstacle_among_results(graph)) return *obstacle;
    tidy();
    if (!has_one_vector(graph, joint_)) return Obstacle::UnlikeVectors;
    return std::move(joint_);
  }

 private:
  enum class Role : uint8_t { Absent, Parallel, Reduced };

  static Role role_of(const Axis& axis) { return axis.is_reduced ? Role::Reduced : Role::Parallel; }

  /// Producers and their consumers come first, because those must line up; then the largest tensors.
  std::vector<std::pair<size_t, size_t>> shared_accesses(const Graph& graph) const {
    const std::vector<Access>& all = joint_.accesses;
    std::vector<std::pair<size_t, size_t>> pairs;
    for (size_t a = 0; a < first_accesses_; ++a) {
      for (size_t b = first_accesses_; b < all.size(); ++b) {
        if (all[a].node == all[b].node) pairs.emplace_back(a, b);
      }
    }
    std::ranges::stable_sort(pairs, std::greater(), [&](const auto& pair) {
      return std::tuple(all[pair.first].is_write || all[pair.second].is_write, graph[all[pair.first].node].elements());
    });
    return pairs;
  }

  bool is_only_in(size_t side, size_t axis) const {
    return roles_[axis][side] != Role::Absent && roles_[axis][1 - side] == Role::Absent;
  }

  std::vector<size_t> axes_only_in(size_t side) const {
    std::vector<size_t> axes;
    for (size_t axis = 0; axis < roles_.size(); ++axis) {
      if (is_only_in(side, axis)) axes.push_back(axis);
    }
    return axes;
  }

  bool split_to_match(Stride stride, Stride other) {
    const int64_t end = other.step * joint_.axes[other.axis].extent;
    if (!split_at(joint_, stride, other.step) && !split_at(joint_, stride, end)) return false;
    roles_.push_back(roles_[stride.axis]);
    return true;
  }

  bool unify(size_t in_first, size_t in_second) {
    const int64_t extent = joint_.axes[in_first].extent;
    if (extent != joint_.axes[in_second].extent) return false;
    int64_t& step = joint_.axes[in_first].vector_step;
    const int64_t other_step = joint_.axes[in_second].vector_step;
    if (step && other_step && step != other_step) return false;
    step = std::max(step, other_step);
    std::swap(roles_[in_first][1], roles_[in_second][1]);
    substitute_axes(joint_, {{axis_name(in_second), axis_symbol(in_first, extent)}});
    return true;
  }

  bool align_once(size_t first_access, size_t second_access) {
    for (const Stride a : strides_in(joint_.accesses[first_access].offset)) {
      for (const Stride b : strides_in(joint_.accesses[second_access].offset)) {
        if (!is_only_in(0, a.axis) || !is_only_in(1, b.axis)) continue;
        if ((a.step == b.step && unify(a.axis, b.axis)) || split_to_match(a, b) || split_to_match(b, a)) return true;
      }
    }
    return false;
  }

  bool has_role(size_t side, Role role) const {
    return std::ranges::any_of(roles_, [&](const auto& roles) { return roles[side] == role; });
  }

  /// Whether a side lacks an axis within a vector, and so can do its work once for the neighbours along that.
  bool may_leave_out(size_t side, size_t axis) const {
    return joint_.axes[axis].vector_step != 0 && is_only_in(1 - side, axis) && !has_role(side, Role::Reduced);
  }

  /// Both reduce the same axes; or one reduces none, and covers all the other's axes or just its parallel ones.
  bool roles_agree() const {
    const size_t leader = has_role(0, Role::Reduced) ? 0 : 1;
    const bool both_reduce = has_role(1 - leader, Role::Reduced);
    const auto every_axis = [&](Role role_if_reduced) {
      return std::ranges::all_of(std::views::iota(size_t{0}, roles_.size()), [&](size_t axis) {
        const std::array<Role, 2>& roles = roles_[axis];
        return roles[1 - leader] == (roles[leader] == Role::Reduced ? role_if_reduced : roles[leader]) ||
               may_leave_out(0, axis) || may_leave_out(1, axis);
      });
    };
    return both_reduce ? every_axis(Role::Reduced) : every_axis(Role::Parallel) || every_axis(Role::Absent);
  }

  /// A thread can use a result of its own kernel only if it is the one that computed it.
  std::optional<Obstacle> obstacle_among_results(const Graph& graph) const {
    for (const Access& write : joint_.accesses) {
      if (!write.is_write) continue;
      for (const Access& read : joint_.accesses) {
        if (read.is_write || read.node != write.node) continue;
        if (name_of(graph[write.node]) == "segment_set") return Obstacle::SegmentSet;
        if (read.offset != write.offset || graph[write.node].kind == NodeKind::Placed) return Obstacle::OthersResults;
      }
    }
    return std::nullopt;
  }

  void tidy() {
    std::vector<Axis> axes;
    Substitution renamed;
    for (size_t axis = 0; axis < roles_.size(); ++axis) {
      const Role role = std::max(roles_[axis][0], roles_[axis][1]);
      if (role == Role::Absent) continue;
      if (axis != axes.size())
        renamed.emplace_back(axis_name(axis), axis_symbol(axes.size(), joint_.axes[axis].extent));
      axes.push_back({joint_.axes[axis].extent, role == Role::Reduced, joint_.axes[axis].vector_step});
    }
    joint_.axes = axes;
    substitute_axes(joint_, renamed);
    std::ranges::sort(joint_.anchors, {}, &Anchor::node);
    std::vector<Access> distinct;
    distinct.reserve(joint_.accesses.size());
    for (Access& access : joint_.accesses) {
      const auto same = std::ranges::find_if(
          distinct, [&](const Access& seen) { return seen.node == access.node && seen.offset == access.offset; });
      if (same == distinct.end()) {
        distinct.push_back(std::move(access));
      } else {
        same->is_write |= access.is_write;
      }
    }
    joint_.accesses = std::move(distinct);
  }

  Segment joint_;
  size_t first_accesses_;
  std::vector<std::array<Role, 2>> roles_;
};

/// A scatter may be the last pass of reductions that do not touch its memory, as where a norm's result goes into a
/// cache.
bool may_follow(const Graph& graph, const Node& scatter, const Segment& other) {
  const auto reduces = [&](const Anchor& anchor) { return graph[anchor.node].kind == NodeKind::Reduce; };
  const auto touches = [&](const Access& access) {
    return access.node == scatter.operands[0] || &graph[access.node] == &scatter;
  };
  return !scatter.as<attributes::Scatter>().combiner && std::ranges::all_of(other.anchors, reduces) &&
         std::ranges::none_of(other.accesses, touches);
}

/// What keeps one of a segment's anchors from sharing a kernel with `other`, whatever their axes.
std::optional<Obstacle> obstacle_in(const Graph& graph, const Node& node, const Segment& other) {
  if (node.kind == NodeKind::Library) return Obstacle::LibraryCall;
  if (node.kind == NodeKind::Scatter && !may_follow(graph, node, other)) return Obstacle::Scatter;
  if (node.runs_last()) return Obstacle::WriteBack;
  // A scan's kernel has a single pass, over columns in the scan's own order.
  if (node.kind == NodeKind::Scan && std::ranges::any_of(other.axes, &Axis::is_reduced))
    return Obstacle::ScanAndReduction;
  const auto has_other_blocks = [&](const Anchor& theirs) {
    return graph[theirs.node].kind == NodeKind::Partial && graph[theirs.node].shape[0] != node.shape[0];
  };
  if (node.kind == NodeKind::Partial && std::ranges::any_of(other.anchors, has_other_blocks))
    return Obstacle::UnlikePartials;
  return std::nullopt;
}

}  // namespace

std::optional<size_t> Segment::axis_of(const Atom& atom) { return atom.symbol.axis_in(kAxisPrefix); }

int64_t Segment::least_vector_width() const {
  int64_t width = 1;
  for (const Axis& axis : axes) width *= axis.vector_step ? axis.extent : 1;
  return width;
}

void split_for_reshapes(Segment& segment) {
  while (split_for_reshape(segment)) {
  }
}

Segment segment_of(const Graph& graph, NodeId anchor, const std::vector<bool>& is_anchor) {
  const Node& node = graph[anchor];
  Segment segment{.anchors = {{anchor}}};
  if (node.kind == NodeKind::Library) {
    for (const NodeId operand : node.operands) segment.accesses.push_back({operand, {}, false});
    return segment;
  }
  if (node.kind == NodeKind::Scatter) segment.accesses.push_back({node.operands[0], {}, false});
  const auto* reduction = node.if_is<attributes::Reduction>();
  for (int64_t dim = 0; const int64_t extent : domain_of(graph, anchor)) {
    segment.anchors[0].coordinates.push_back(axis_symbol(segment.axes.size(), extent));
    // A Partial joins a kernel whose rows it sums down, so the axes that it keeps are that kernel's reduced ones.
    const bool is_listed = reduction && std::ranges::count(reduction->axes, dim) != 0;
    const bool is_reduced = is_listed != (node.kind == NodeKind::Partial);
    const bool is_in_vector = is_listed && node.kind == NodeKind::VectorReduce;
    if (extent > 1) segment.axes.push_back({extent, is_reduced && !is_in_vector, is_in_vector ? 1 : 0});
    ++dim;
  }
  const Dataflow flow = evaluate(graph, segment.anchors, is_anchor);
  segment.accesses.reserve(2 + std::ranges::count(flow.values, FlowKind::Load, &Flow::kind));
  for (const Flow& value : flow.values) {
    if (value.kind == FlowKind::Load) segment.accesses.push_back({value.node, value.index, false});
  }
  if (node.kind == NodeKind::Placed) {
    // No other anchor can read it here, so the digits in its offset need no axes.
    split_for_reshapes(segment);
    segment.accesses.push_back({anchor, evaluate(graph, segment.anchors, is_anchor).writes[0].offset, true});
  } else {
    segment.accesses.push_back({anchor, flow.writes[0].offset, true});
    split_for_reshapes(segment);
  }
  for (const Flow& value : flow.values) segment.size += is_branch(value) ? fitted::kBranchSize : 1;
  for (const Access& access : segment.accesses) {
    for (const Term& term : access.offset.terms()) term.atom->of.for_each_symbol([&](const Atom&) { ++segment.size; });
  }
  return segment;
}

std::variant<Segment, Obstacle> merge(const Graph& graph, const Segment& first, const Segment& second) {
  for (const auto& [own, other] : {std::pair(&second, &first), std::pair(&first, &second)}) {
    for (const Anchor& anchor : own->anchors) {
      if (const std::optional<Obstacle> obstacle = obstacle_in(graph, graph[anchor.node], *other)) return *obstacle;
    }
  }
  if (first.form != Form::Sweeps || second.form != Form::Sweeps) return Obstacle::OwnForm;
  if (first.size + second.size > fitted::kMostOperations) return Obstacle::TooManyOps;
  if (first.accesses.size() + second.accesses.size() > fitted::kMostTensors) {
    std::set<NodeId> tensors;
    for (const Segment* segment : {&first, &second}) {
      for (const Access& access : segment->accesses) tensors.insert(access.node);
    }
    if (tensors.size() > fitted::kMostTensors) return Obstacle::TooManyTensors;
  }
  return Overlay(first, second).merged(graph);
}

}  // namespace nvfuser
