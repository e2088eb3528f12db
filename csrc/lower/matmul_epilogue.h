#pragma once

#include "lower/all_reduce.h"
#include "lower/vector_reader.h"
#include "plan/matmul_plan.h"

namespace nvfuser::kir {

/// Where a block's tile lies.
struct MatmulTile {
  Index batch;
  Index first_row;
  Index first_column;
};

/// Writes the work that follows a tile's products, whose sums are staged in shared memory. Each warp takes pieces of
/// the tile in turn. Its lanes lie along a row by vectors, so their accesses to memory coalesce.
class MatmulEpilogue {
 public:
  /// `warp` is its number among those of the epilogue.
  MatmulEpilogue(Builder& builder, const Graph& graph, const MatmulPlan& plan, MatmulTile tile, Index warp, Index lane);

  /// Asks L2 for what `run` will load.
  void prefetch();
  void run(BufferId staged);

 private:
  /// A lane's vector of some row. Beyond the edge, it reads the last one that exists in its place.
  struct Place {
    Index row_in_tile;
    Substitution point;
    Condition exists;
  };

  void for_each_piece(const std::function<void()>& body);
  /// A lane's rows of the piece are numbered by `step`, and its vectors in each row by `vector`.
  std::vector<Place> places_at(const Index& step);
  void load_sums(BufferId staged, const Place& place, const Index& slot);
  Emitter emitter_at(VectorReader& reader, const Place& place, const Index& slot);
  void compute_row(VectorReader& reader, const Index& step, const Index& unrolled);
  void add_term(const Accumulator& total, const Index& slot, const Place& place, Value term);
  void reduce_along_row(const MatmulWork::Result& result, std::span<const Place> places, std::span<Emitter> emitters);
  void store_elements(const MatmulWork::Result& result, const Place& place, const Index& slot, Emitter& emitter);
  void store_column_totals(const MatmulWork::Result& result);

  int64_t vectors() const { return MatmulWork::kThreadColumns / work_.width; }
  int64_t rows_in_step() const { return kWarp / plan_.shape.lanes; }

  Builder& builder_;
  const Graph& graph_;
  const MatmulPlan& plan_;
  const MatmulWork& work_;
  MatmulTile tile_;
  Index warp_;
  Index lane_;
  /// These belong to the piece at hand.
  Index piece_row_;
  std::vector<Index> own_vectors_;
  std::vector<Condition> vector_exists_;
  /// There is one for each of the work's sums.
  std::vector<BufferId> sums_;
  std::map<NodeId, Value> row_totals_;
  std::map<NodeId, Accumulator> column_totals_;
};

}  // namespace nvfuser::kir
