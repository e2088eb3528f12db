//: Pieces
// The pieces of a cat. Each has the positions from the previous one's end up to its own. The last, and the slots that
// are not in use, end beyond any position.
template <class T, int Room, int Terms>
struct Pieces {
  const T* tensors[Room];
  int ends[Room];
  int terms[Terms][Room];

  template <class Position>
  int find(Position position) const {
    int piece = 0;
#pragma unroll
    for (int left = Room; left > 1; left -= left / 2) piece += position >= ends[piece + left / 2 - 1] ? left / 2 : 0;
    return piece;
  }

  // It wraps around, since threads outside the tensor ask too.
  template <class Offset, class... Coordinates>
  Offset offset(int piece, Coordinates... coordinates) const {
    uint64 sum = terms[0][piece];
    int term = 0;
    ((sum += uint64(terms[++term][piece]) * uint64(coordinates)), ...);
    return Offset(sum);
  }
};
