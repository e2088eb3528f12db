#pragma once

#include "graph/dataflow.h"
#include "kernel/builder.h"

namespace nvfuser::kir {

/// The piece of a cat that a tabled load reads at some point.
struct FoundPiece {
  BufferId tensor;
  /// The value of PieceTable::kOffset.
  Index offset;
  /// The first position beyond it.
  Value end;
};

/// Searches the table. The elements of an aligned vector make the same search, so `hoist` leaves only one.
FoundPiece find_piece(Builder& builder, const Flow& load, const PieceTable& table, const Substitution& point);

/// Whether only the end of a piece can keep a vector from being one access, and some end may lie within the vector.
bool may_straddle_pieces(const Flow& load, const PieceTable& table, const Substitution& point, Symbol element,
                         int64_t width);

}  // namespace nvfuser::kir
