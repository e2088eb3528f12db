#pragma once

#include <map>

#include "lower/attention_tile.h"

namespace nvfuser::kir {

/// A thread's work on the scores of `count` of its block's queries, from `first` on.
class Scores {
 public:
  /// It computes what is the same for all keys, such as the position that a mask compares them with.
  Scores(Builder& builder, const AttentionPlan& plan, AttentionTile& tile, const Index& first, int64_t count);

  /// Without `dot`, it can emit only what needs none.
  Emitter emitter_at(const Index& key, const Index& query, std::optional<Value> dot = std::nullopt);
  /// Whether the key exists, and no mask hides it from the query.
  Value is_shown(const Index& key, const Index& query);
  Value exponential(Value score, Value centre) const;

 private:
  Builder& builder_;
  const AttentionWorkload& work_;
  AttentionTile& tile_;
  Index first_;
  std::map<ValueId, BufferId> kept_;
};

/// Applies the op of this name to Floats.
Value applied(std::string_view op, std::vector<Value> operands);

/// Multiplies or divides by each factor in turn. Without `start`, it starts from 1.
Value with_factors(Builder& builder, Emitter& emitter, std::optional<Value> start,
                   std::span<const Attention::Factor> factors);

}  // namespace nvfuser::kir
