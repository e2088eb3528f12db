#pragma once

#include "lower/vector_reader.h"

namespace nvfuser::kir {

/// Writes out a dataflow's values as the tensor cores take them: two 16-bit floats to a register. Quantised weights are
/// converted two at a time, where that gives the same bits as converting each.
class PairEmitter {
 public:
  /// `held` answers for the Loads that `reader` was told to leave.
  PairEmitter(Builder& builder, const Graph& graph, const Dataflow& flow, VectorReader& reader, Index slot,
              Substitution point, const std::map<NodeId, Value>& held);

  Value single(ValueId id) { return emitter_.value(id); }
  /// Both values, rounded to `dtype`, with the first in the lower half.
  Value pair(ValueId low, ValueId high, DataType dtype);

 private:
  /// A whole number that is some bits of a loaded integer, plus a constant.
  struct Field {
    VectorReader::Place place;
    /// It is counted from the start of the vector.
    int64_t first_bit;
    int64_t bits;
    bool is_signed;
    int64_t offset = 0;

    Range range() const;
  };

  std::optional<Value> look_up(Emitter& emitter, ValueId id);
  std::optional<int64_t> whole_constant(ValueId id) const;
  std::optional<Field> field_of(ValueId id) const;
  std::optional<Field> applied(const Flow& value) const;
  std::optional<Value> shifted_word(const VectorReader::Place& place, int64_t first_bit) const;

  /// The value that has the same rounding to `dtype`, behind any casts to and from that.
  ValueId behind_casts(ValueId id, DataType dtype) const;
  bool is_exact_in(ValueId id, DataType dtype) const;
  std::optional<Value> from_one_word(ValueId low, ValueId high, DataType dtype) const;

  Builder& builder_;
  const Graph& graph_;
  const Dataflow& flow_;
  VectorReader& reader_;
  Index slot_;
  const std::map<NodeId, Value>& held_;
  Emitter emitter_;
};

}  // namespace nvfuser::kir
