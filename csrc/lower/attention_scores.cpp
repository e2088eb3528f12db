#include "lower/attention_scores.h"

namespace nvfuser::kir {

Scores::Scores(Builder& builder, const AttentionPlan& plan, AttentionTile& tile, const Index& first, int64_t count)
    : builder_(builder), work_(plan.work), tile_(tile), first_(first) {
  if (work_.query_values.empty()) return;
  for (const ValueId id : work_.query_values) kept_[id] = builder.local("kept", work_.flow[id].dtype, count);
  builder.loop("query_slot", count, LoopKind::Unrolled, [&](const Index& query) {
    Emitter emitter = tile.emitter_at(tile.at_query(first + query));
    for (const auto& [id, buffer] : kept_) builder.add(Store{buffer, query, emitter.value(id)});
  });
}

Emitter Scores::emitter_at(const Index& key, const Index& query, std::optional<Value> dot) {
  const auto held = [this, query, dot = std::move(dot)](Emitter&, ValueId id) -> std::optional<Value> {
    if (id == work_.dot) return dot;
    const auto kept = kept_.find(id);
    if (kept == kept_.end()) return std::nullopt;
    return builder_.load(kept->second, query);
  };
  Substitution point = tile_.at_key(key);
  return tile_.emitter_at(joined(std::move(point), tile_.at_query(first_ + query)), held);
}

Value Scores::is_shown(const Index& key, const Index& query) {
  if (work_.masks.empty()) return tile_.exists(key);
  Emitter emitter = emitter_at(key, query);
  std::vector<Value> operands{tile_.exists(key)};
  std::string text = "{0}";
  for (const Mask& mask : work_.masks) {
    text += " && !(";
    for (const auto& [id, holds] : mask.tests) {
      text += fmt::format("{}{{{}}} && ", holds ? "" : "!", operands.size());
      operands.push_back(emitter.value(id));
    }
    text += fmt::format("{{{}}} == -infinity)", operands.size());
    const Value bias = emitter.value(mask.bias);
    operands.push_back(isNarrowFloat(bias.dtype) ? convert(bias, DataType::Float) : bias);
  }
  return builder_.let("is_shown", call(std::move(text), DataType::Bool, std::move(operands)));
}

Value Scores::exponential(Value score, Value centre) const {
  const Value gap = builder_.let("gap", applied("sub", {std::move(score), std::move(centre)}));
  return apply(*work_.exp, DataType::Float, {gap});
}

Value applied(std::string_view op, std::vector<Value> operands) {
  return apply(op_named(op), DataType::Float, std::move(operands));
}

Value with_factors(Builder& builder, Emitter& emitter, std::optional<Value> start,
                   std::span<const Attention::Factor> factors) {
  const Value one = constant(1.0, DataType::Float);
  for (const auto& [value, op] : factors) {
    Value factor = emitter.value(value);
    if (start || op->name != "mul")
      factor = builder.let("weighted", apply(*op, DataType::Float, {start.value_or(one), std::move(factor)}));
    start = std::move(factor);
  }
  return start.value_or(one);
}

}  // namespace nvfuser::kir
