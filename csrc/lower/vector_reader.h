#pragma once

#include "lower/emitter.h"

namespace nvfuser::kir {

/// Loads what a dataflow needs ahead of its use. The dataflow is of several neighbouring elements, and those of its
/// loads that are neighbours in memory become one vector. It has registers for several `slots` of them.
class VectorReader {
 public:
  /// Where a Load is among the registers of a slot.
  struct Place {
    size_t vector;
    int64_t element;
  };

  /// Declares the registers here. It does not load `held_nodes`, which the kernel has computed.
  VectorReader(Builder& builder, const Dataflow& flow, int64_t slots, std::span<const NodeId> held_nodes = {});

  /// Tells the caches that whole vectors are not needed again.
  void read_once();
  void load(const Index& slot, const Substitution& point);

  /// An Emitter's answer for a Load. One that was not loaded ahead, because its address needs a value, is loaded here.
  Value loaded(Emitter& emitter, ValueId id, const Index& slot);
  std::optional<Place> place_of(ValueId id) const;
  /// The 32-bit register that has this bit of a vector, if the vector is whole registers.
  std::optional<Value> word_at(size_t vector, int64_t bit, const Index& slot) const;

 private:
  struct Vector {
    ValueId first;
    int64_t elements;
    BufferId buffer;
  };

  int64_t bytes_of(const Vector& vector) const { return vector.elements * dataTypeSize(flow_[vector.first].dtype); }

  Builder& builder_;
  const Dataflow& flow_;
  std::vector<Vector> vectors_;
  std::map<ValueId, Place> places_;
};

/// Asks L2 for what a VectorReader would load.
void prefetch_loads(Builder& builder, const Dataflow& flow, const Substitution& point,
                    std::span<const NodeId> held_nodes = {});

/// Loads one element from its tensor, where its condition holds.
Value load_now(Builder& builder, Emitter& emitter, const Dataflow& flow, ValueId id);

}  // namespace nvfuser::kir
