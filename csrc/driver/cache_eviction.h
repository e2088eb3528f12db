#pragma once

// Bounds the disk cache. Processes share a running total in a locked file, so only a full cache is scanned. The total
// errs high, as when an entry is replaced, and each scan corrects it.

#include <cstdint>
#include <filesystem>

namespace nvfuser {

/// The tuner's records have this extension. They are tiny, and neither counted against the limit nor evicted.
constexpr const char* kRecordExtension = ".tuned";

/// Counts an entry just written. If the entries then exceed `limit`, deletes the least recently used.
void account_and_evict(const std::filesystem::path& directory, uint64_t added_bytes, uint64_t limit);

struct CacheContents {
  int64_t kernels = 0;
  int64_t debugging_files = 0;
  int64_t records = 0;
  uint64_t bytes = 0;
};
CacheContents cache_contents(const std::filesystem::path& directory);

/// Deletes every entry that it can, and no other file.
void clear_cache(const std::filesystem::path& directory);

}  // namespace nvfuser
