#pragma once

// Compiled kernels that outlive the process. An entry holds its whole key and a checksum, so a hash
// collision or a damaged file is only a miss.

#include <filesystem>
#include <optional>
#include <string>

namespace nvfuser {

struct Binary {
  std::string image;
  int64_t registers = 0;
  /// For each thread, the bytes that it keeps in local memory for want of registers.
  int64_t spill_bytes = 0;
};

/// NVFUSER_CACHE_DIR, else `nvfuser` in the user's cache folder. Empty if the user has none.
std::filesystem::path cache_directory();

std::optional<Binary> read_cached(std::string_view key);
/// Evicts old entries to stay within NVFUSER_CACHE_BYTES. Warns once if the folder cannot be written.
void write_cached(std::string_view key, const Binary& binary);

}  // namespace nvfuser
