#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace nvfuser {

/// Every free decision about the kernel of a large product. A block has two consumer warpgroups, which multiply, and
/// one producer thread, which starts the copies. It takes one tile after another.
struct MatmulChoices {
  /// A consumer has this many bands of 64 rows, and all of the tile's columns.
  int64_t bands = 0;
  int64_t columns = 0;
  /// With 0 the consumers play ping-pong: each takes whole tiles in turn, and runs the epilogue while the other
  /// multiplies. Otherwise they share each tile, and this many further warps run its epilogue during the next.
  int64_t epilogue_warps = 0;
  /// A cluster has this many tiles, one below the other or side by side. Each block copies its part of the operand
  /// that they share to all.
  int64_t cluster_down = 1;
  int64_t cluster_across = 1;
  /// The ring in shared memory has this many steps along the depth.
  int64_t stages = 0;
  /// A thread of the epilogue loads this many rows at a time.
  int64_t unroll = 1;
  /// Tiles are taken down and then across bands of this many clusters.
  int64_t band = 1;
  /// What the epilogue reads is asked of L2 before the tile's sums are ready.
  bool prefetches = true;
  /// Otherwise there is a block for each tile.
  bool is_persistent = true;

  std::string to_string() const;
  std::string name() const;
};

/// Which matrix products get a generated kernel.
enum class MatmulPolicy : uint8_t { Never, WhereQuicker, WherePossible };

constexpr std::string_view kMeasuredSlower = "the tuner has measured that the library is quicker";

}  // namespace nvfuser
