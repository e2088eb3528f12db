#pragma once

// Compiled kernels that outlive the process.

#include <filesystem>
#include <optional>
#include <string>

#include "support/clock.h"

namespace nvfuser {

struct Binary {
  std::string image;
  int64_t registers = 0;
  /// This is how many bytes each thread keeps in local memory for want of registers.
  int64_t spill_bytes = 0;
  /// It is empty unless this process compiled it.
  Period compiling;
  /// It is set if the binary has to be loaded from a file that a debugger can find.
  std::filesystem::path file;
};

/// Returns NVFUSER_CACHE_DIR, or else `nvfuser` in the user's cache folder. The path is empty if the user has none.
std::filesystem::path cache_directory();

/// NVFUSER_CACHE_BYTES, or its default.
uint64_t cache_byte_limit();

std::optional<Binary> read_cached(std::string_view key);
/// Evicts old entries to stay within `cache_byte_limit`. Returns false if the folder cannot be written.
bool write_cached(std::string_view key, const Binary& binary);

/// What the tuner has chosen. A record is never evicted or replaced, since results' last bits depend on it.
std::optional<std::string> read_record(std::string_view key);
/// Returns the record that stands, which another process may have written first. If the folder cannot be written, this
/// process remembers it.
std::string keep_record(std::string_view key, const std::string& text);

/// Writes a source or a library where debuggers and profilers can find it, until it is evicted like any entry.
std::filesystem::path keep_for_debugging(std::string_view contents, std::string_view extension);

}  // namespace nvfuser
