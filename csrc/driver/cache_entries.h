#pragma once

// The files that the cache folder and kernel packs hold. An entry's checksum covers its whole key, so one that is
// damaged, or whose name collides with another's, is only a miss.

#include "driver/disk_cache.h"

namespace nvfuser {

constexpr const char* kKernelExtension = ".kernel";

struct CacheEntry {
  std::string name;
  std::string bytes;
};

std::string entry_name(std::string_view key, std::string_view extension);

CacheEntry kernel_entry(std::string_view key, const Binary& binary);
/// The result is empty if the entry is damaged.
std::string_view key_in(std::string_view kernel_bytes);
std::optional<Binary> binary_in(std::string_view kernel_bytes, std::string_view key);

CacheEntry record_entry(std::string_view key, std::string_view text);
std::optional<std::string> record_in(std::string_view record_bytes, std::string_view key);

}  // namespace nvfuser
