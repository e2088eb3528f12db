#include "driver/cache_entries.h"

#include <cstring>

#include "driver/cache_eviction.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// This precedes the key and the image. The checksum covers everything after itself.
struct Header {
  uint64_t checksum;
  uint64_t key_bytes;
  int64_t registers;
  int64_t spill_bytes;
};

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

uint64_t checksum_of(std::string_view entry) { return hash_of(entry.substr(sizeof Header::checksum)); }

Header header_of(std::string_view entry) {
  Header header{};
  std::memcpy(&header, entry.data(), sizeof header);
  return header;
}

}  // namespace

std::string entry_name(std::string_view key, std::string_view extension) {
  return fmt::format("{:016x}{}", hash_of(key), extension);
}

CacheEntry kernel_entry(std::string_view key, const Binary& binary) {
  Header header{0, key.size(), binary.registers, binary.spill_bytes};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes.append(key).append(binary.image);
  header.checksum = checksum_of(bytes);
  std::memcpy(bytes.data(), &header, sizeof header);
  return {entry_name(key, kKernelExtension), std::move(bytes)};
}

std::string_view key_in(std::string_view kernel_bytes) {
  if (kernel_bytes.size() < sizeof(Header)) return "";
  const Header header = header_of(kernel_bytes);
  return header.checksum == checksum_of(kernel_bytes) ? kernel_bytes.substr(sizeof header, header.key_bytes) : "";
}

std::optional<Binary> binary_in(std::string_view kernel_bytes, std::string_view key) {
  if (key.empty() || key_in(kernel_bytes) != key) return std::nullopt;
  const Header header = header_of(kernel_bytes);
  return Binary{std::string(kernel_bytes.substr(sizeof header + key.size())), header.registers, header.spill_bytes};
}

// A record's first line is a checksum of its key and its text.
CacheEntry record_entry(std::string_view key, std::string_view text) {
  return {entry_name(key, kRecordExtension),
          fmt::format("{:016x}\n{}", hash_of(fmt::format("{}\n{}", key, text)), text)};
}

std::optional<std::string> record_in(std::string_view record_bytes, std::string_view key) {
  const std::string_view text = record_bytes.substr(record_bytes.find('\n') + 1);
  return record_bytes == record_entry(key, text).bytes ? std::optional(std::string(text)) : std::nullopt;
}

}  // namespace nvfuser
