#include <algorithm>

#include "partition/attention.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// The length of the one axis that a reduction runs along, or 0 if there are several.
int64_t length_of(const Graph& graph, NodeId reduction) {
  const Shape& shape = graph[graph[reduction].operands[0]].shape;
  const Shape& axes = graph[reduction].reduction().axes;
  const bool has_one = std::ranges::count_if(axes, [&](int64_t axis) { return shape[axis] > 1; }) == 1;
  return has_one ? product(shape) / graph[reduction].elements() : 0;
}

class Matcher {
 public:
  Matcher(const Graph& graph, std::span<const NodeId> inner, std::vector<bool> is_anchor)
      : graph_(graph), inner_(inner), is_anchor_(std::move(is_anchor)), flow_(found_.flow) {}

  std::optional<Attention> match(NodeId anchor) && {
    found_.depth = length_of(graph_, inner_[0]);
    found_.keys = length_of(graph_, inner_[1]);
    const auto is_along_keys = [&](NodeId id) { return length_of(graph_, id) == found_.keys; };
    const auto is_float = [&](NodeId id) { return graph_[id].dtype == DataType::Float; };
    if (found_.depth == 0 || found_.depth > fitted::kWidestHead || found_.keys == 0 ||
        !std::ranges::all_of(inner_.subspan(1), is_along_keys) || !std::ranges::all_of(inner_, is_float)) {
      return std::nullopt;
    }
    is_anchor_[anchor] = false;
    for (const NodeId id : inner_) is_anchor_[id] = true;
    lay_out(anchor);
    if (flow_.size() > fitted::kMostOperations || !loads_each_reduction_once()) return std::nullopt;
    by_key_ = varying_with(flow_, Attention::kKey);
    if (!match_weights() || !match_dot() || !match_totals()) return std::nullopt;
    if (!assign_roles() || found_.extent_of(Attention::Role::Column) > fitted::kWidestHead) return std::nullopt;
    return std::move(found_);
  }

 private:
  /// A reduction's Load, and the value that it combines.
  struct Opened {
    ValueId load;
    ValueId term;
  };

  /// Splits the result's axes until the views of heads and groups leave no divisions, so that equal elements have equal
  /// coordinates.
  void lay_out(NodeId anchor) {
    Segment& space = found_.space;
    space.anchors = {{anchor}};
    for (const int64_t extent : graph_[anchor].shape) {
      const Symbol name = Symbol::coordinate(space.axes.size(), Segment::kAxisPrefix);
      space.anchors[0].coordinates.push_back(Index::counter(name, extent));
      if (extent > 1) space.axes.push_back({extent, false});
    }
    for (size_t before = SIZE_MAX; before != space.axes.size();) {
      before = space.axes.size();
      open_reductions();
      for (const Flow& value : flow_.values) {
        for (const Index& coordinate : value.coordinates) space.accesses.push_back({value.node, coordinate, false});
      }
      split_for_reshapes(space);
      space.accesses.clear();
    }
    flow_.writes[0].offset = offset_of(space.anchors[0].coordinates, graph_[anchor].strides);
  }

  /// Evaluates the anchor, and the operand of each reduction at the place where that is first loaded.
  void open_reductions() {
    std::vector<Anchor> reads = found_.space.anchors;
    opened_.clear();
    flow_ = evaluate_reads(graph_, reads, is_anchor_);
    // One more read only adds values, so the earlier ones keep their numbers.
    for (ValueId id = 0; id < flow_.size(); ++id) {
      const NodeId reduction = flow_[id].node;
      if (!loads_reduction(flow_[id]) || opened_.contains(reduction)) continue;
      const Node& node = graph_[reduction];
      const Symbol along = reduction == inner_[0] ? Attention::kDepth : Attention::kKey;
      std::vector<Index> at = flow_[id].coordinates;
      for (const int64_t axis : node.reduction().axes)
        at.insert(at.begin() + axis, Index::counter(along, graph_[node.operands[0]].shape[axis]));
      reads.push_back({node.operands[0], std::move(at)});
      flow_ = evaluate_reads(graph_, reads, is_anchor_);
      opened_[reduction] = {id, flow_.writes.back().value};
    }
  }

  bool loads_reduction(const Flow& value) const {
    return value.kind == FlowKind::Load && std::ranges::count(inner_, value.node) != 0;
  }

  bool loads_each_reduction_once() const {
    const auto is_plain = [&](const auto& entry) {
      return flow_[entry.second.load].when.is_true() && flow_[entry.second.load].gathered.empty();
    };
    const auto loads = std::ranges::count_if(flow_.values, [&](const Flow& value) { return loads_reduction(value); });
    return opened_.size() == inner_.size() && loads == std::ssize(inner_) && std::ranges::all_of(opened_, is_plain);
  }

  bool computes(ValueId id, std::string_view op) const {
    return flow_[id].kind == FlowKind::Apply && flow_[id].dtype == DataType::Float &&
           graph_[flow_[id].node].computes(op);
  }

  /// A weight cannot be rounded before the sum that divides it is known, so it keeps the bits that these would drop.
  bool only_rounds(ValueId id) const {
    const DataType to = flow_[id].dtype;
    return flow_[id].kind == FlowKind::Apply && graph_[flow_[id].node].kind == NodeKind::Cast &&
           (to == DataType::Float || to == DataType::Half || to == DataType::BFloat16);
  }

  /// Peels the factors off a term of the weighted sum, down to its exponential.
  bool match_weights() {
    found_.dot = opened_.at(inner_[0]).load;
    found_.weighted = opened_.at(inner_[1]).load;
    const std::vector<bool> from_dot = derived_from(flow_, [&](ValueId id) { return id == found_.dot; });
    for (power_ = opened_.at(inner_[1]).term; !computes(power_, "exp");) {
      const std::vector<ValueId>& operands = flow_[power_].operands;
      if (only_rounds(power_)) {
        power_ = operands[0];
        continue;
      }
      if (!computes(power_, "mul") && !computes(power_, "div") && !computes(power_, "truediv")) return false;
      const size_t side = computes(power_, "mul") && !from_dot[operands[0]] ? 1 : 0;
      if (from_dot[operands[1 - side]]) return false;
      factors_.push_back({operands[1 - side], graph_[flow_[power_].node].op()});
      power_ = operands[side];
    }
    std::ranges::reverse(factors_);
    const ValueId exponent = flow_[power_].operands[0];
    if (!computes(exponent, "sub")) return false;
    found_.exp = graph_[flow_[power_].node].op();
    found_.score = flow_[exponent].operands[0];
    found_.centre = flow_[exponent].operands[1];
    return from_dot[found_.score] && !by_key_[found_.centre];
  }

  bool match_dot() {
    const ValueId term = opened_.at(inner_[0]).term;
    if (!computes(term, "mul")) return false;
    found_.query = flow_[term].operands[0];
    found_.key = flow_[term].operands[1];
    if (by_key_[found_.query]) std::swap(found_.query, found_.key);
    return by_key_[found_.key] && !by_key_[found_.query];
  }

  bool match_totals() {
    for (const NodeId id : inner_.subspan(2)) {
      const auto [load, term] = opened_.at(id);
      if (graph_[id].reduces_by("max") && term == found_.score && !found_.maximum) {
        found_.maximum = load;
      } else if (graph_[id].reduces_by("sum") && term == power_ && !found_.total) {
        found_.total = load;
      } else {
        return false;
      }
    }
    const std::vector<bool> is_late =
        derived_from(flow_, [&](ValueId id) { return id != found_.dot && found_.is_reduction(id); });
    const auto comes_too_late = [&](const Attention::Factor& each) {
      return by_key_[each.value] && is_late[each.value];
    };
    return !is_late[found_.score] && std::ranges::none_of(factors_, comes_too_late);
  }

  bool assign_roles() {
    using enum Attention::Role;
    std::vector<std::vector<bool>> by_axis;
    for (size_t axis = 0; axis < found_.space.axes.size(); ++axis) {
      by_axis.push_back(varying_with(flow_, Symbol::coordinate(axis, Segment::kAxisPrefix)));
      found_.roles.push_back(by_axis.back()[found_.score] ? Query : Column);
    }
    for (const Attention::Factor& factor : factors_) {
      bool by_column = false;
      for (size_t axis = 0; axis < by_axis.size(); ++axis)
        by_column |= found_.roles[axis] == Column && by_axis[axis][factor.value];
      auto& among_keys = by_column ? found_.value_factors : found_.weight_factors;
      (by_key_[factor.value] ? among_keys : found_.final_factors).push_back(factor);
    }
    for (size_t axis = 0; axis < by_axis.size(); ++axis) {
      const auto varies = [&](const Attention::Factor& factor) { return by_axis[axis][factor.value]; };
      const bool has_own_keys = by_axis[axis][found_.key] || std::ranges::any_of(found_.value_factors, varies);
      if (found_.roles[axis] == Query && has_own_keys) found_.roles[axis] = Head;
    }
    return !found_.value_factors.empty();
  }

  const Graph& graph_;
  std::span<const NodeId> inner_;
  std::vector<bool> is_anchor_;
  Attention found_;
  Dataflow& flow_;
  std::map<NodeId, Opened> opened_;
  std::vector<bool> by_key_;
  /// The exponential of a score.
  ValueId power_ = -1;
  std::vector<Attention::Factor> factors_;
};

}  // namespace

int64_t Attention::extent_of(Role role) const {
  int64_t extent = 1;
  for (size_t axis = 0; axis < roles.size(); ++axis) extent *= roles[axis] == role ? space.axes[axis].extent : 1;
  return extent;
}

std::vector<bool> derived_from(const Dataflow& flow, const std::function<bool(ValueId)>& is_source) {
  std::vector<bool> is_derived(flow.size());
  const auto is_marked = [&](ValueId id) -> bool { return is_derived[id]; };
  for (ValueId id = 0; id < flow.size(); ++id) {
    is_derived[id] = is_source(id) || std::ranges::any_of(flow[id].operands, is_marked) ||
                     std::ranges::any_of(flow[id].gathered, is_marked);
  }
  return is_derived;
}

std::vector<bool> varying_with(const Dataflow& flow, Symbol symbol) {
  return derived_from(flow,
                      [&](ValueId id) { return flow[id].index.mentions(symbol) || flow[id].when.mentions(symbol); });
}

std::optional<Attention> match_attention(const Graph& graph, NodeId anchor, std::span<const NodeId> inner,
                                         std::vector<bool> is_anchor) {
  return Matcher(graph, inner, std::move(is_anchor)).match(anchor);
}

}  // namespace nvfuser
