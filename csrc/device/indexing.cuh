//: divide modulo
// No index that matters is negative, so these skip the work of signed division.
inline int divide(int x, int divisor) { return int(unsigned(x) / unsigned(divisor)); }
inline int modulo(int x, int divisor) { return int(unsigned(x) % unsigned(divisor)); }
inline int64 divide(int64 x, int64 divisor) { return int64(uint64(x) / uint64(divisor)); }
inline int64 modulo(int64 x, int64 divisor) { return int64(uint64(x) % uint64(divisor)); }
inline int64 divide(int64 x, int divisor) { return divide(x, int64(divisor)); }
inline int64 modulo(int64 x, int divisor) { return modulo(x, int64(divisor)); }

//: Divisor
// The host works these out. They are exact for dividends below 2^31.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;
};
inline int divide(int x, Divisor by) { return int(multiply_high(x, by.multiplier) >> by.shift); }
inline int modulo(int x, Divisor by) { return int(x - divide(x, by) * by.value); }

//: block_number
// In practice, blocks start in this order.
inline unsigned block_number() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }

//: edge_column
// The elements of a row that no aligned vector holds: `head` of them at its start, and the rest at its end.
template <int Width, class Position>
inline Position edge_column(int number, int head, Position length) {
  return number < head ? number : number + ((length - head) & -Width);
}

//: atomic_maximum
// These take the magnitude of `x`, whose bits are in the order of integers, with NaN above all else.
inline void atomic_maximum(float* at, float x) {
  atomic_maximum(reinterpret_cast<int*>(at), bit_cast<int>(x) & 0x7fffffff);
}
inline void atomic_maximum(double* at, double x) {
  atomic_maximum(reinterpret_cast<int64*>(at), bit_cast<int64>(x) & 0x7fffffffffffffff);
}

//: checked_index
inline int64 checked_index(int64 index, int64 extent, bool is_used) {
  if (uint64(index) < uint64(extent)) return index;
  if (is_used) fail_assertion("an index is out of range for the axis that it selects from");
  return 0;
}
