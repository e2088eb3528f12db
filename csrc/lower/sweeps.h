#pragma once

#include "lower/emitter.h"
#include "lower/piece_lookup.h"
#include "lower/runs.h"
#include "lower/tile.h"

namespace nvfuser::kir {

/// A value held in registers at every point of a span.
struct Fragment {
  BufferId buffer;
  Span span;
  /// It holds only the current vector.
  bool is_one_vector = false;
};

/// What a sweep does with the values that it computes.
struct Sinks {
  struct Accumulation {
    ValueId value;
    Accumulator accumulator;
    Span span = kPerRow;
    /// It is a ShiftedSums, which must know a thread's first element.
    bool is_shifted = false;
  };

  std::vector<std::pair<ValueId, Fragment>> kept;
  std::vector<Accumulation> accumulated;
  std::vector<const Write*> written;

  std::vector<ValueId> values() const;
};

/// A sweep visits a thread's share of the tile. It first loads its operands into fragments, so that the loads
/// are in flight together, and later sweeps reuse those.
class Sweeper {
 public:
  Sweeper(Builder& builder, const Graph& graph, const Workload& work, Tile& tile)
      : builder_(builder),
        graph_(graph),
        work_(work),
        flow_(work.flow),
        tile_(tile),
        varies_by_element_(tile.element_variation()) {}

  void sweep(const Sinks& sinks, Span span);
  /// Computes, once for each row, what sweeps towards `targets` would otherwise repeat for each element.
  void keep_row_values(std::span<const ValueId> targets);
  /// Asks L2 for what the current tile will load, or for what will be new in the one `rows_ahead` rows further on.
  void prefetch(std::optional<Number> rows_ahead);
  /// Until its fragment is dropped, a value comes from the Load `source`.
  void load_in_place_of(ValueId id, ValueId source);
  /// Reads one vector of a Load into its place in `buffer`.
  void load_into(BufferId buffer, ValueId id, const Point& vector);

  /// What is in registers and in scope.
  std::map<ValueId, Fragment> fragments;

 private:
  Span span_of(ValueId id) const;
  Index slot_in(const Fragment& fragment, const Point& point) const;
  Emitter emitter_at(const Point& point, Substitution symbols);
  /// A tabled load searches for its piece, unless it is given that.
  void copy_in(ValueId id, const Point& point, Substitution symbols, BufferId buffer, const Index& slot,
               const FoundPiece* piece = nullptr);
  void load(ValueId id, const Point* only_vector = nullptr);
  void load_transposed(std::span<const ValueId> ids, const std::function<void()>& before_barrier);
  ValueId staged_value(const Write& write) const;
  bool is_stored_singly(const Write& write) const;
  void store_singly(const Write& write, Emitter& emitter);
  Substitution gathered_for(const Write& write, const Point& vector);
  void add_to(const Sinks::Accumulation& sink, Emitter& emitter, const Point& point);
  std::vector<ValueId> reduce_within(const Point& vector, Span span, std::span<const ValueId> needed);
  Span span_of(const Write& write, Span swept) const;
  void compute_element(const Sinks& sinks, std::span<const Fragment> staged, const Point& point);
  void compute_vector(const Sinks& sinks, Span span, const Point& vector, bool checks_indices);

  Builder& builder_;
  const Graph& graph_;
  const Workload& work_;
  const Dataflow& flow_;
  Tile& tile_;
  std::vector<bool> varies_by_element_;
  /// The writes of the current sweep that go through shared memory.
  std::map<const Write*, Run> written_runs_;
};

}  // namespace nvfuser::kir
