#include "driver/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <functional>

#include "driver/cache_eviction.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/lru_cache.h"
#include "support/paths.h"
#include "support/require.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

/// This precedes the key and the image. The checksum covers everything after itself.
struct Header {
  uint64_t checksum;
  uint64_t key_bytes;
  int64_t registers;
  int64_t spill_bytes;
};

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

uint64_t checksum_of(std::string_view entry) { return hash_of(entry.substr(sizeof Header::checksum)); }

fs::path entry_path(const fs::path& directory, std::string_view key, std::string_view extension = ".kernel") {
  return directory / fmt::format("{:016x}{}", hash_of(key), extension);
}

/// A file's time of modification is its time of last use. The file system's own clock is too coarse to order uses.
void mark_used(const fs::path& path) {
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
}

/// An entry is code that we will run, so it is empty unless it is a plain file of this user's or of root's.
std::string read_entry(const fs::path& path) {
  constexpr off_t kMostBytes = 1 << 28;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return "";
  std::string entry;
  if (struct stat file{}; fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) && file.st_size <= kMostBytes &&
                          (file.st_uid == geteuid() || file.st_uid == 0)) {
    entry.resize(file.st_size);
    if (read(descriptor, entry.data(), entry.size()) != file.st_size) entry.clear();
  }
  close(descriptor);
  return entry;
}

/// Writes a file under a name of its own, and has `name_it` give it the real one, so that no reader sees a part.
bool write_whole(const fs::path& directory, std::string_view entry, const std::function<bool(const char*)>& name_it) {
  std::error_code ignored;
  fs::create_directories(directory.parent_path(), ignored);
  mkdir(directory.c_str(), S_IRWXU);
  std::string aside = directory / "partial-XXXXXX";
  const int descriptor = mkstemp(aside.data());
  if (descriptor < 0) return false;
  close(descriptor);
  const bool is_written = write_file(aside, entry) && name_it(aside.c_str());
  fs::remove(aside, ignored);
  return is_written;
}

bool publish(const fs::path& path, std::string_view entry, uint64_t limit) {
  if (!write_whole(path.parent_path(), entry, [&](const char* aside) { return std::rename(aside, path.c_str()) == 0; }))
    return false;
  mark_used(path);
  account_and_evict(path.parent_path(), entry.size(), limit);
  return true;
}

/// A record's first line is a checksum of its key and its text.
std::string record_of(std::string_view key, std::string_view text) {
  return fmt::format("{:016x}\n{}", hash_of(fmt::format("{}\n{}", key, text)), text);
}

/// Holds the records that could not be written, by their paths.
LruCache<std::string, std::string>& unwritten_records() {
  static LruCache<std::string, std::string> records(1 << 16);
  return records;
}

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = environment_path("NVFUSER_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = environment_path("XDG_CACHE_HOME"); !caches.empty()) return caches / "nvfuser";
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".cache" / "nvfuser";
}

uint64_t cache_byte_limit() {
  const std::string text = environment("NVFUSER_CACHE_BYTES");
  if (text.empty()) return uint64_t{1} << 30;
  uint64_t limit = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), limit);
  NVF_REQUIRE(error == std::errc() && end == text.data() + text.size(),
              "NVFUSER_CACHE_BYTES must be a whole number of bytes, such as 1073741824, but is '{}'", text);
  return limit;
}

std::optional<Binary> read_cached(std::string_view key) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return std::nullopt;
  cache_byte_limit();  // refuses a bad value whether or not this is a hit
  const fs::path path = entry_path(directory, key);
  const std::string entry = read_entry(path);
  Header header{};
  if (entry.size() < sizeof header || entry.size() - sizeof header < key.size()) return std::nullopt;
  std::memcpy(&header, entry.data(), sizeof header);
  const std::string_view rest = std::string_view(entry).substr(sizeof header);
  if (header.checksum != checksum_of(entry) || header.key_bytes != key.size() || !rest.starts_with(key))
    return std::nullopt;
  mark_used(path);
  return Binary{std::string(rest.substr(key.size())), header.registers, header.spill_bytes};
}

bool write_cached(std::string_view key, const Binary& binary) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return true;
  Header header{0, key.size(), binary.registers, binary.spill_bytes};
  std::string entry(reinterpret_cast<const char*>(&header), sizeof header);
  entry.append(key).append(binary.image);
  header.checksum = checksum_of(entry);
  std::memcpy(entry.data(), &header, sizeof header);
  return publish(entry_path(directory, key), entry, cache_byte_limit());
}

std::optional<std::string> read_record(std::string_view key) {
  const fs::path path = entry_path(cache_directory(), key, kRecordExtension);
  if (const auto remembered = unwritten_records().find(path)) return *remembered;
  const std::string entry = path.has_parent_path() ? read_entry(path) : "";
  std::string text = entry.substr(entry.find('\n') + 1);
  return entry == record_of(key, text) ? std::optional(std::move(text)) : std::nullopt;
}

std::string keep_record(std::string_view key, const std::string& text) {
  const fs::path path = entry_path(cache_directory(), key, kRecordExtension);
  // A link fails where there is a file already. Only a damaged one is then replaced.
  const auto name_it = [&](const char* aside) {
    return link(aside, path.c_str()) == 0 || read_record(key) || std::rename(aside, path.c_str()) == 0;
  };
  if (path.has_parent_path()) write_whole(path.parent_path(), record_of(key, text), name_it);
  if (std::optional<std::string> standing = read_record(key)) return std::move(*standing);
  return *unwritten_records().insert(path, std::make_shared<std::string>(text));
}

fs::path keep_for_debugging(std::string_view contents, std::string_view extension) {
  // A small limit would evict the file before its compiler or its debugger has read it.
  const uint64_t limit = std::max(cache_byte_limit(), uint64_t{256} << 20);
  const fs::path directory = cache_directory();
  const fs::path path = fs::absolute(entry_path(directory, contents, extension));
  NVF_REQUIRE(!directory.empty() && publish(path, contents, limit),
              "kernel_lineinfo and kernel_debug keep each kernel's source in the cache folder, but '{}' cannot be "
              "written; set NVFUSER_CACHE_DIR",
              directory.string());
  return path;
}

}  // namespace nvfuser
