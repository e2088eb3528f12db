// Copies dense memory into a strided tensor of up to four axes, the innermost first. It moves units of `unit_bytes`,
// which the sizes count; strides are in bytes. A dense target may end with a `tail` of bytes that fill no unit.

constexpr unsigned kCopyThreads = 128;
constexpr unsigned kCopyUnroll = 2;

struct alignas(16) SixteenBytes {
  unsigned words[4];
};

struct CopyTarget {
  char* data;
  unsigned sizes[3];
  int64 strides[4];
};

template <int Axis = 0>
inline int64 offset_of(unsigned unit, const CopyTarget& target) {
  if constexpr (Axis < 3) {
    if (const unsigned size = target.sizes[Axis]; unit >= size)
      return unit % size * target.strides[Axis] + offset_of<Axis + 1>(unit / size, target);
  }
  return unit * target.strides[Axis];
}

template <class Unit>
inline void copy_units(const char* from, const CopyTarget& target, unsigned units) {
  const unsigned first = blockIdx.x * kCopyThreads * kCopyUnroll + threadIdx.x;
  Unit held[kCopyUnroll];
#pragma unroll
  for (unsigned step = 0; step < kCopyUnroll; ++step) {
    const unsigned unit = first + step * kCopyThreads;
    if (unit < units) held[step] = reinterpret_cast<const Unit*>(from)[unit];
  }
#pragma unroll
  for (unsigned step = 0; step < kCopyUnroll; ++step) {
    const unsigned unit = first + step * kCopyThreads;
    if (unit < units) *reinterpret_cast<Unit*>(target.data + offset_of(unit, target)) = held[step];
  }
}

// A dump reads the parameters one to a line.
// clang-format off
extern "C" __global__ void __launch_bounds__(kCopyThreads) strided_copy(
    const char* from,
    char* to,
    const int64 unit_bytes,
    const int64 units,
    const int64 tail,
    const int64 size0,
    const int64 size1,
    const int64 size2,
    const int64 stride0,
    const int64 stride1,
    const int64 stride2,
    const int64 stride3) {
  // clang-format on
  wait_for_previous_kernel();
  admit_next_kernel();
  const CopyTarget target{
      to, {unsigned(size0), unsigned(size1), unsigned(size2)}, {stride0, stride1, stride2, stride3}};
  if (unit_bytes == 16) {
    copy_units<SixteenBytes>(from, target, unsigned(units));
  } else if (unit_bytes == 8) {
    copy_units<uint64>(from, target, unsigned(units));
  } else if (unit_bytes == 4) {
    copy_units<unsigned>(from, target, unsigned(units));
  } else if (unit_bytes == 2) {
    copy_units<unsigned short>(from, target, unsigned(units));
  } else {
    copy_units<uint8>(from, target, unsigned(units));
  }
  if (blockIdx.x == 0 && threadIdx.x < tail) to[16 * units + threadIdx.x] = from[16 * units + threadIdx.x];
}
