#include "lower/emitter.h"

#include <algorithm>

#include "kernel/cuda_printer.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

Value leaf(const Node& node) {
  if (node.kind == NodeKind::Argument)
    return {.kind = Value::Kind::Argument, .dtype = node.dtype, .argument = node.argument};
  const auto& known = node.as<attributes::Constant>();
  if (!known.is_dynamic) return constant(known.value, node.dtype);
  return dynamic_constant(known.words ? *known.words : words_of(known.value, node.dtype), node.dtype);
}

}  // namespace

Value Emitter::value(ValueId id) {
  if (const auto found = emitted_.find(id); found != emitted_.end()) return found->second;
  if (std::optional<Value> kept = lookup_(*this, id)) return emitted_.emplace(id, std::move(*kept)).first->second;
  // This is not in `compute`, whose large frame would then be on the stack once for each op of a chain.
  std::vector<Value> operands;
  operands.reserve(flow_[id].operands.size());
  for (const ValueId operand : flow_[id].operands) operands.push_back(value(operand));
  return emitted_.emplace(id, compute(id, std::move(operands))).first->second;
}

const Substitution& Emitter::point_for(ValueId id) {
  for (const ValueId gathered : flow_[id].gathered) {
    const Index& symbol = flow_[gathered].index;
    if (std::ranges::count(point_, symbol.as_symbol(), &Substitution::value_type::first) != 0) continue;
    const std::string name = builder_.fresh_name("index");
    builder_.add(Let{name, value(gathered)});
    point_.emplace_back(symbol.as_symbol(), Index::symbol(name, symbol.range()));
  }
  return point_;
}

Value Emitter::compute(ValueId id, std::vector<Value> operands) {
  const Flow& flow = flow_[id];
  const Node& node = graph_[flow.node];
  switch (flow.kind) {
    case FlowKind::Leaf:
      return leaf(node);
    case FlowKind::Position:
      return builder_.let("position", convert(index_value(index_of(id)), flow.dtype));
    case FlowKind::Apply:
      return builder_.let(name_of(node), node.op() ? apply(*node.op(), flow.dtype, std::move(operands))
                                                   : convert(std::move(operands[0]), flow.dtype));
    case FlowKind::Choose:
      operands.insert(operands.begin(), test(condition_of(id)));
      return builder_.let("piece", apply(op_named("where"), flow.dtype, std::move(operands)));
    case FlowKind::CheckedIndex: {
      const Number extent = Number::dynamic(flow.index.range().max + 1);
      Value checked =
          call("checked_index({0}, {1}, {2})", flow.dtype, {operands[0], index_value(extent), test(condition_of(id))});
      checked.has_effect = true;
      return builder_.let("checked", std::move(checked));
    }
    case FlowKind::Load:
    case FlowKind::Reduce:
    case FlowKind::Scan:
    case FlowKind::Partial:
    case FlowKind::VectorReduce:
      break;
  }
  NVF_UNREACHABLE();
}

}  // namespace nvfuser::kir
