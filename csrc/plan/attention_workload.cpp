#include "plan/attention_workload.h"

#include <algorithm>
#include <cmath>

#include "support/require.h"

namespace nvfuser {
namespace {

/// Each role's axes keep the order that the weighted sum has them in.
void flatten_roles(AttentionWorkload& work) {
  const auto name_of_axis = [](size_t axis) { return Symbol::coordinate(axis, Segment::kAxisPrefix); };
  Substitution flat;
  for (const auto& [role, symbol] : {std::pair(Attention::Role::Head, AttentionWorkload::kHead),
                                     std::pair(Attention::Role::Query, AttentionWorkload::kQuery),
                                     std::pair(Attention::Role::Column, AttentionWorkload::kColumn)}) {
    std::vector<size_t> axes;
    for (size_t axis = 0; axis < work.roles.size(); ++axis) {
      if (work.roles[axis] == role) axes.push_back(axis);
    }
    std::ranges::stable_sort(axes, std::greater(),
                             [&](size_t axis) { return work.flow[work.weighted].index.scale_of(name_of_axis(axis)); });
    Shape extents;
    for (const size_t axis : axes) extents.push_back(work.space.axes[axis].extent);
    for (size_t i = 0; Index& coordinate : unflatten(Index::counter(symbol, product(extents)), extents))
      flat.emplace_back(name_of_axis(axes[i++]), std::move(coordinate));
  }
  for (Flow& value : work.flow.values) {
    value.index = value.index.substitute(flat);
    value.when = value.when.substitute(flat);
  }
  work.flow.writes[0].offset = work.flow.writes[0].offset.substitute(flat);
}

/// The values that `targets` are computed from, not looking behind those that `stops` accepts.
std::vector<ValueId> cone_of(const Dataflow& flow, std::span<const ValueId> targets,
                             const std::function<bool(ValueId)>& stops) {
  std::vector<bool> is_needed(flow.size());
  for (const ValueId id : targets) is_needed[id] = true;
  std::vector<ValueId> cone;
  for (ValueId id = flow.size(); id-- > 0;) {
    if (!is_needed[id]) continue;
    cone.push_back(id);
    if (stops(id)) continue;
    for (const ValueId operand : flow[id].operands) is_needed[operand] = true;
  }
  std::ranges::reverse(cone);
  return cone;
}

std::vector<ValueId> values_of(std::span<const Attention::Factor> factors) {
  std::vector<ValueId> values;
  for (const Attention::Factor& factor : factors) values.push_back(factor.value);
  return values;
}

AttentionWorkload::Stream stream_of(const Graph& graph, const Dataflow& flow, std::span<const ValueId> targets,
                                    Symbol along, int64_t width) {
  AttentionWorkload::Stream stream{along, width};
  const std::vector<bool> is_wide = varying_with(flow, along);
  const std::vector<bool> by_key = varying_with(flow, Attention::kKey);
  for (const ValueId id : cone_of(flow, targets, [](ValueId) { return false; })) {
    if (flow[id].kind != FlowKind::Load) {
      stream.keeps_zeros &= graph[flow[id].node].kind == NodeKind::Cast;
      continue;
    }
    stream.loads.push_back(id);
    if (is_wide[id]) stream.wide_loads.push_back(id);
    if (!is_wide[id] || !by_key[id]) continue;
    stream.bytes += dataTypeSize(flow[id].dtype);
    stream.widest = std::max<int64_t>(stream.widest, dataTypeSize(flow[id].dtype));
  }
  return stream;
}

std::optional<AttentionWorkload::NarrowOperands> narrow_operands(const Graph& graph, const AttentionWorkload& work) {
  const Dataflow& flow = work.flow;
  const auto before_widening = [&](ValueId id) {
    const bool is_cast = flow[id].kind == FlowKind::Apply && graph[flow[id].node].kind == NodeKind::Cast;
    return is_cast ? flow[id].operands[0] : id;
  };
  const AttentionWorkload::NarrowOperands narrow{before_widening(work.query), before_widening(work.key),
                                                 before_widening(work.value_factors[0].value)};
  const DataType dtype = flow[narrow.key].dtype;
  const auto is_streamed = [&](ValueId id) { return flow[id].kind == FlowKind::Load && flow[id].dtype == dtype; };
  // Tensor cores keep 15 or more bits of a weight, which only a narrow result hides. Other factors could take the
  // weights out of range.
  const bool may_round = work.exp->approximates && isNarrowFloat(graph[flow.writes[0].node].dtype) &&
                         work.weight_factors.empty() && work.value_stream.keeps_zeros;
  const bool are_narrow = (dtype == DataType::Half || dtype == DataType::BFloat16) && is_streamed(narrow.key) &&
                          is_streamed(narrow.value) && flow[narrow.query].dtype == dtype;
  return may_round && are_narrow ? std::optional(narrow) : std::nullopt;
}

/// Follows -inf from the score back through the ops that pass it on.
class MaskFinder {
 public:
  MaskFinder(const Graph& graph, const Attention& attention)
      : graph_(graph),
        flow_(attention.flow),
        from_dot_(derived_from(flow_, [&](ValueId id) { return id == attention.dot; })) {}

  std::vector<Mask> find(ValueId score) && {
    visit(score, {});
    return std::move(masks_);
  }

 private:
  /// A value that is used twice is visited twice, so the search must be bounded.
  static constexpr int kMostVisits = 64;

  std::optional<double> constant(ValueId id) const {
    const auto* known =
        flow_[id].kind == FlowKind::Leaf ? graph_[flow_[id].node].if_is<attributes::Constant>() : nullptr;
    const auto* value = known ? std::get_if<double>(&known->value) : nullptr;
    return value ? std::optional(*value) : std::nullopt;
  }

  void visit(ValueId id, const std::vector<std::pair<ValueId, bool>>& tests) {
    if (++visits_ > kMostVisits || kindOf(flow_[id].dtype) != TypeKind::Floating) return;
    if (!from_dot_[id]) {
      if (std::isinf(constant(id).value_or(INFINITY))) masks_.push_back({tests, id});
      return;
    }
    if (flow_[id].kind != FlowKind::Apply) return;
    const Node& node = graph_[flow_[id].node];
    const std::vector<ValueId>& operands = flow_[id].operands;
    const auto is_positive = [&](ValueId factor) { return constant(factor).value_or(0) > 0; };
    if (node.computes("where") && !from_dot_[operands[0]]) {
      for (const bool holds : {true, false}) {
        std::vector<std::pair<ValueId, bool>> narrower = tests;
        narrower.emplace_back(operands[0], holds);
        visit(operands[holds ? 1 : 2], narrower);
      }
    } else if (node.computes("add")) {
      for (const ValueId operand : operands) visit(operand, tests);
    } else if (node.computes("sub") || (node.kind == NodeKind::Cast && dataTypeSize(node.dtype) > 1)) {
      visit(operands[0], tests);
    } else if (node.computes("div") || node.computes("truediv")) {
      if (is_positive(operands[1])) visit(operands[0], tests);
    } else if (node.computes("mul") || node.computes("fma")) {
      if (is_positive(operands[0])) visit(operands[1], tests);
      if (is_positive(operands[1])) visit(operands[0], tests);
      if (node.computes("fma")) visit(operands[2], tests);
    }
  }

  const Graph& graph_;
  const Dataflow& flow_;
  std::vector<bool> from_dot_;
  std::vector<Mask> masks_;
  int visits_ = 0;
};

}  // namespace

AttentionWorkload attention_workload(const Graph& graph, const Partition& parts, const Segment& segment) {
  std::optional<Attention> matched = match_attention(graph, segment.anchors[0].node, segment.inner, parts.is_anchor);
  NVF_ENSURE(matched);
  AttentionWorkload work{std::move(*matched)};
  flatten_roles(work);
  work.heads = work.extent_of(Attention::Role::Head);
  work.queries = work.extent_of(Attention::Role::Query);
  work.key_stream = stream_of(graph, work.flow, {&work.key, 1}, Attention::kDepth, work.depth);
  work.value_stream = stream_of(graph, work.flow, values_of(work.value_factors), AttentionWorkload::kColumn,
                                work.extent_of(Attention::Role::Column));
  work.value_stream.keeps_zeros &= work.value_factors.size() == 1 && work.value_factors[0].op->name == "mul";
  work.narrow = narrow_operands(graph, work);
  work.masks = MaskFinder(graph, work).find(work.score);
  work.by_key = varying_with(work.flow, Attention::kKey);
  std::vector<ValueId> targets = values_of(work.weight_factors);
  targets.push_back(work.score);
  work.query_values = cone_of(work.flow, targets, [&](ValueId id) { return !work.by_key[id]; });
  std::erase_if(work.query_values, [&](ValueId id) { return work.by_key[id] || work.flow[id].kind == FlowKind::Leaf; });
  return work;
}

}  // namespace nvfuser
