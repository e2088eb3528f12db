#include <cmath>

#include "plan/workload.h"

namespace nvfuser {
namespace {

class OnlineFinder {
 public:
  OnlineFinder(const Graph& graph, const Workload& work) : graph_(graph), work_(work), flow_(work.flow) {}

  std::optional<OnlineSoftmax> softmax_ending_in(ValueId sum) const {
    if (!is_float_sum(sum)) return std::nullopt;
    const ValueId term = flow_[sum].operands[0];
    if (!is(term, FlowKind::Apply, "exp") || !is(flow_[term].operands[0], FlowKind::Apply, "sub")) return std::nullopt;
    const std::vector<ValueId>& sides = flow_[flow_[term].operands[0]].operands;
    if (!is(sides[1], FlowKind::Reduce, "max") || flow_[sides[1]].operands[0] != sides[0]) return std::nullopt;
    return OnlineSoftmax{sides[1], sum, term};
  }

  std::optional<Moments> moments_ending_in(ValueId squares) const {
    if (!is_float_sum(squares) || !is_square(flow_[squares].operands[0])) return std::nullopt;
    const ValueId distance = flow_[flow_[squares].operands[0]].operands[0];
    if (!is(distance, FlowKind::Apply, "sub")) return std::nullopt;
    const ValueId x = flow_[distance].operands[0];
    const ValueId centre = flow_[distance].operands[1];
    if (is(centre, FlowKind::Reduce, "mean") && flow_[centre].operands[0] == x) return Moments{x, centre, squares};
    const ValueId sum = averaged(centre);
    if (sum < 0 || !is_float_sum(sum) || flow_[sum].operands[0] != x) return std::nullopt;
    return Moments{x, std::nullopt, squares};
  }

 private:
  bool is(ValueId id, FlowKind kind, std::string_view op) const {
    const Node& node = graph_[flow_[id].node];
    return flow_[id].kind == kind && (kind == FlowKind::Reduce ? node.reduces_by(op) : node.computes(op));
  }

  bool is_float_sum(ValueId id) const {
    return is(id, FlowKind::Reduce, "sum") && kindOf(flow_[id].dtype) == TypeKind::Floating;
  }

  std::optional<double> constant(ValueId id) const {
    const auto* known = graph_[flow_[id].node].if_is<attributes::Constant>();
    const auto* value = known ? std::get_if<double>(&known->value) : nullptr;
    return flow_[id].kind == FlowKind::Leaf && value ? std::optional(*value) : std::nullopt;
  }

  bool is_square(ValueId id) const {
    const std::vector<ValueId>& operands = flow_[id].operands;
    return (is(id, FlowKind::Apply, "mul") && operands[0] == operands[1]) ||
           (is(id, FlowKind::Apply, "pow") && constant(operands[1]) == 2.0);
  }

  /// The value that `id` divides by the length of a row, or -1.
  ValueId averaged(ValueId id) const {
    const std::vector<ValueId>& operands = flow_[id].operands;
    const auto is_rounded = [&](ValueId given, double exact) {
      return constant(given) == std::get<double>(convertValue(exact, flow_[id].dtype));
    };
    const auto length = static_cast<double>(work_.columns);
    if ((is(id, FlowKind::Apply, "div") || is(id, FlowKind::Apply, "truediv")) && is_rounded(operands[1], length))
      return operands[0];
    if (!is(id, FlowKind::Apply, "mul")) return -1;
    return is_rounded(operands[1], 1 / length) ? operands[0] : is_rounded(operands[0], 1 / length) ? operands[1] : -1;
  }

  const Graph& graph_;
  const Workload& work_;
  const Dataflow& flow_;
};

}  // namespace

bool join_online_reductions(const Graph& graph, Workload& work) {
  const OnlineFinder finder(graph, work);
  bool has_joined = false;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (work.is_online(id)) continue;
    if (const auto softmax = finder.softmax_ending_in(id); softmax && !work.is_online(softmax->maximum)) {
      work.softmaxes.push_back(*softmax);
      work.flow.values[id].operands = work.flow[softmax->maximum].operands;
      has_joined = true;
    } else if (std::optional<Moments> found = finder.moments_ending_in(id)) {
      if (found->mean && work.is_online(*found->mean)) found->mean.reset();
      work.moments.push_back(*found);
      work.flow.values[id].operands = {found->of};
      has_joined = true;
    }
  }
  work.variations = variations_of(work.flow);
  return has_joined;
}

}  // namespace nvfuser
