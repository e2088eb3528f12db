#pragma once

#include <unordered_map>

#include "graph/dataflow.h"
#include "kernel/builder.h"

namespace nvfuser::kir {

/// Writes out dataflow values at one point of a loop nest, each at most once.
class Emitter {
 public:
  /// Where the lowering keeps a value, if it does. It must answer for every load, reduction and scan.
  using Lookup = std::function<std::optional<Value>(Emitter&, ValueId)>;

  /// `point` gives the dataflow's symbols their values here.
  Emitter(Builder& builder, const Graph& graph, const Dataflow& flow, Substitution point, Lookup lookup)
      : builder_(builder), graph_(graph), flow_(flow), point_(std::move(point)), lookup_(std::move(lookup)) {}

  Value value(ValueId id);
  /// The `index` and `when` of a value at this point, having emitted any gathered indices in them.
  Index index_of(ValueId id) { return flow_[id].index.substitute(point_for(id)); }
  Condition condition_of(ValueId id) { return flow_[id].when.substitute(point_for(id)); }
  const Substitution& point_for(ValueId id);

 private:
  [[gnu::noinline]] Value compute(ValueId id, std::vector<Value> operands);

  Builder& builder_;
  const Graph& graph_;
  const Dataflow& flow_;
  Substitution point_;
  Lookup lookup_;
  std::unordered_map<ValueId, Value> emitted_;
};

}  // namespace nvfuser::kir
