#pragma once

#include "graph/graph.h"

namespace nvfuser {

/// The pieces of a cat that one load reads. A kernel takes this as an argument and searches it for each vector, so
/// neither its text nor its registers grow with the number of pieces.
struct PieceTable {
  /// In the load's index, it stands for the part that differs between pieces.
  static constexpr Symbol kOffset = "piece_offset";

  struct Piece {
    NodeId tensor;
    /// The piece has the positions along the cat from the previous piece's end up to its own. The last has no end.
    Traced end;
    /// The part of its offset that differs is a constant, and then a multiple of each of the load's other coordinates.
    std::vector<Traced> terms;
  };

  /// The View that it comes from.
  NodeId cat;
  std::vector<Piece> pieces;
  /// This power of two divides every end.
  int64_t grain = 1;

  /// There is room for some more pieces, so that few counts need a kernel of their own.
  int64_t room() const { return round_up(std::ssize(pieces), pieces.size() <= 16 ? 4 : 16); }
  int64_t terms() const { return std::ssize(pieces[0].terms); }
  /// It must match `Pieces` in device/pieces.cuh.
  int64_t bytes() const { return room() * (8 + 4 + 4 * terms()); }
};

}  // namespace nvfuser
