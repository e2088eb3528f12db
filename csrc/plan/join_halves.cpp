#include "plan/join_halves.h"

#include <algorithm>

#include "plan/renaming.h"

namespace nvfuser {
namespace {

/// A value, and then the operand of each op of one operand that leads to it.
std::vector<ValueId> unary_chain(const Dataflow& flow, ValueId id) {
  std::vector<ValueId> chain{id};
  while (flow[id].kind == FlowKind::Apply && flow[id].operands.size() == 1) chain.push_back(id = flow[id].operands[0]);
  return chain;
}

/// Adds values to a dataflow that are those of the first piece before `boundary`, and those of the second from there
/// on.
class Joiner {
 public:
  Joiner(const Graph& graph, Dataflow& flow, const Bound& boundary) : graph_(graph), flow_(flow), boundary_(boundary) {}

  /// The operands that a choice should have instead, if they save any arithmetic.
  std::optional<std::vector<ValueId>> operands_for(ValueId first, ValueId second) {
    const std::vector<ValueId> firsts = unary_chain(flow_, first);
    const std::vector<ValueId> seconds = unary_chain(flow_, second);
    for (auto a = firsts.begin(); a != firsts.end(); ++a) {
      const auto b = std::ranges::find(seconds, flow_[*a].node, [&](ValueId id) { return flow_[id].node; });
      if (b == seconds.end()) continue;
      const std::optional<ValueId> one = joined(*a, *b);
      if (!one || !saves_arithmetic_) break;
      return std::vector{applied({firsts.begin(), a}, *one), applied({seconds.begin(), b}, *one)};
    }
    return std::nullopt;
  }

 private:
  ValueId add(Flow value) {
    flow_.values.push_back(std::move(value));
    return flow_.size() - 1;
  }

  /// `operand` through a chain of ops, of which the last comes first.
  ValueId applied(std::span<const ValueId> chain, ValueId operand) {
    for (size_t i = chain.size(); i-- > 0;) {
      Flow value = flow_[chain[i]];
      value.operands = {operand};
      operand = add(std::move(value));
    }
    return operand;
  }

  std::optional<ValueId> joined(ValueId a, ValueId b) {
    if (a == b) return a;
    if (const auto found = joined_.find({a, b}); found != joined_.end()) return found->second;
    Flow value = flow_[a];
    const Flow other = flow_[b];
    if (value.kind != other.kind || value.node != other.node) return std::nullopt;
    if (value.kind == FlowKind::Load) {
      const Index distance = other.index - value.index;
      value.when = without_boundary(value.when, true);
      if (!distance.is_constant() || value.when != without_boundary(other.when, false)) return std::nullopt;
      value.index += boundary_.index / Number::dynamic(boundary_.limit.value) * distance.constant();
    } else if (value.kind != FlowKind::Apply) {
      return std::nullopt;
    }
    for (size_t i = 0; i < value.operands.size(); ++i) {
      const std::optional<ValueId> operand = joined(value.operands[i], other.operands[i]);
      if (!operand) return std::nullopt;
      value.operands[i] = *operand;
    }
    saves_arithmetic_ |= value.kind == FlowKind::Apply && graph_[value.node].kind != NodeKind::Cast;
    return joined_[{a, b}] = add(std::move(value));
  }

  /// A bound on the other side comes from a pad or a cat around this one, and must stay.
  Condition without_boundary(const Condition& condition, bool is_upper) const {
    std::vector<Bound> bounds = condition.bounds();
    std::erase(bounds, Bound{boundary_.index, boundary_.limit, is_upper});
    return Condition::of_bounds(std::move(bounds));
  }

  const Graph& graph_;
  Dataflow& flow_;
  const Bound& boundary_;
  std::map<std::pair<ValueId, ValueId>, ValueId> joined_;
  bool saves_arithmetic_ = false;
};

/// Whether it chooses by a position that a division by the boundary turns into 0 or 1.
bool chooses_between_halves(const Flow& value) {
  if (value.kind != FlowKind::Choose || value.when.bounds().size() != 1) return false;
  const auto& [position, boundary, is_upper] = value.when.bounds()[0];
  return is_upper && boundary.value > 0 && boundary.value % kWholeVectors == 0 && position.range().min >= 0 &&
         position.range().max < 2 * boundary.value;
}

}  // namespace

Workload join_halves(const Graph& graph, Workload work) {
  const std::vector<Flow>& values = work.flow.values;
  if (std::ranges::none_of(values, chooses_between_halves) || !work.transposed.empty() ||
      std::ranges::count(values, FlowKind::CheckedIndex, &Flow::kind) != 0)
    return work;
  Workload joined = work;
  joined.flow.values.clear();
  std::vector<ValueId> renamed;
  bool has_changed = false;
  for (Flow value : values) {
    rename(value.operands, renamed);
    if (chooses_between_halves(value)) {
      Joiner joiner(graph, joined.flow, value.when.bounds()[0]);
      if (const auto operands = joiner.operands_for(value.operands[0], value.operands[1])) {
        value.operands = *operands;
        has_changed = true;
      }
    }
    renamed.push_back(joined.flow.size());
    joined.flow.values.push_back(std::move(value));
  }
  if (!has_changed) return work;
  rename_uses(joined, renamed);
  remove_dead_values(joined);
  joined.variations = variations_of(joined.flow);
  return joined;
}

}  // namespace nvfuser
