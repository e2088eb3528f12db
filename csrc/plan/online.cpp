#include <cmath>

#include "plan/workload.h"

namespace nvfuser {
namespace {

class PairFinder {
 public:
  PairFinder(const Graph& graph, const Workload& work) : graph_(graph), work_(work), flow_(work.flow) {}

  std::optional<OnlinePair> ending_in(ValueId second) const {
    if (!is(second, FlowKind::Reduce, "add") || kindOf(flow_[second].dtype) != TypeKind::Floating) return std::nullopt;
    const ValueId term = flow_[second].operands[0];
    const bool is_softmax = is(term, FlowKind::Apply, "exp");
    if (!is_softmax && !is_square(term)) return std::nullopt;
    const ValueId distance = flow_[term].operands[0];
    if (!is(distance, FlowKind::Apply, "sub")) return std::nullopt;
    const ValueId x = flow_[distance].operands[0];
    const ValueId centre = flow_[distance].operands[1];
    const ValueId first = is_softmax ? centre : averaged(centre);
    if (first < 0 || !is(first, FlowKind::Reduce, is_softmax ? "maximum" : "add") || flow_[first].operands[0] != x)
      return std::nullopt;
    return OnlinePair{is_softmax, first, second, centre, term};
  }

 private:
  bool is(ValueId id, FlowKind kind, std::string_view op) const {
    if (flow_[id].kind != kind || !graph_[flow_[id].node].op) return false;
    const std::string_view name = graph_[flow_[id].node].op->name;
    return name == op || (name.starts_with("hardware_") && name.substr(name.find('_') + 1) == op);
  }

  std::optional<double> constant(ValueId id) const {
    const Node& node = graph_[flow_[id].node];
    const auto* value = std::get_if<double>(&node.value);
    return flow_[id].kind == FlowKind::Leaf && node.kind == NodeKind::Constant && value ? std::optional(*value)
                                                                                        : std::nullopt;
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

bool pair_reductions(const Graph& graph, Workload& work) {
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    const std::optional<OnlinePair> pair = PairFinder(graph, work).ending_in(id);
    if (!pair || work.is_paired(pair->first) || work.is_paired(id)) continue;
    work.pairs.push_back(*pair);
    work.flow.values[id].operands = work.flow[pair->first].operands;
  }
  work.variations = variations_of(work.flow);
  return !work.pairs.empty();
}

}  // namespace nvfuser
