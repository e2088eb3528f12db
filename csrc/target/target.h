#pragma once

#include <cstdint>
#include <string_view>

namespace nvfuser {

constexpr int64_t kWarp = 32;
constexpr int64_t kCacheLineBytes = 128;
constexpr int64_t kSectorBytes = 32;
/// No GPU hands out shared memory in larger pieces.
constexpr int64_t kSharedGrain = 256;
constexpr int64_t kMostGridY = 65535;

/// A GPU, as far as planning needs to know it.
struct Target {
  /// It is 90 for sm_90.
  int architecture = 0;
  int64_t sm_count = 0;
  int64_t threads_per_sm = 0;
  int64_t threads_per_block = 1024;
  int64_t registers_per_sm = 65536;
  int64_t shared_bytes_per_block = 0;
  /// It is 1 where there are no clusters.
  int64_t cluster_size = 1;
  /// The peak bandwidth of its memory.
  int64_t bytes_per_second = 0;

  /// NVFUSER_DISABLE=early_starts clears it.
  bool allows_early_starts = true;

  bool has_16_bit_mma() const { return architecture >= 80; }
  /// Later GPUs have other instructions for their tensor cores.
  bool has_wgmma() const { return architecture == 90; }
  bool has_tma() const { return architecture >= 90; }
  bool has_async_copies() const { return architecture >= 80; }
  /// Whether a kernel can be launched while the one before it drains.
  bool has_dependent_launch() const { return architecture >= 90 && allows_early_starts; }

  /// How many blocks an SM holds if each thread has this many registers.
  int64_t blocks_per_sm_with(int64_t registers, int64_t threads) const;
  /// Whether so many blocks are one wave that fills over half of the SMs' `room`. Under dependent launch such blocks
  /// start wherever the kernel before leaves room first, so they crowd onto some SMs, which takes up to 30% longer.
  bool is_crowded_by(int64_t blocks, int64_t room) const;
  /// The shared memory that each block can have if this many are to fit on an SM.
  int64_t shared_bytes_for_each(int64_t blocks_per_sm) const;

  /// The best-known GPU of an architecture such as "sm_90".
  static Target named(std::string_view name);
  /// What is planned for where no GPU says otherwise: an H100.
  static Target usual() { return named("sm_90"); }
};

}  // namespace nvfuser
