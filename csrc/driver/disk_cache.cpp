#include "driver/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <functional>

#include "driver/cache_eviction.h"
#include "driver/kernel_packs.h"
#include "driver/trusted_files.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/lru_cache.h"
#include "support/paths.h"
#include "support/require.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

/// A file's time of modification is its time of last use. The file system's own clock is too coarse to order uses.
void mark_used(const fs::path& path) {
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
}

/// Reads an entry that `torch.compiler.load_cache_artifacts` has put in torch's cache. Torch sets this variable when it
/// first uses that.
std::string read_carried(const std::string& name) {
  const fs::path torchs = environment("TORCHINDUCTOR_CACHE_DIR");
  return torchs.empty() ? "" : read_trusted(torchs / "nvfuser" / name);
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

/// Holds the records that could not be written, by their paths.
LruCache<std::string, std::string>& unwritten_records() {
  static LruCache<std::string, std::string> records(1 << 16);
  return records;
}

std::optional<std::string> find_record(std::string_view key) {
  const std::string name = entry_name(key, kRecordExtension);
  // A record that was brought here goes first, since the kernel that it chooses came with it.
  for (const auto& pack : loaded_packs()) {
    const auto found = pack->entries.find(name);
    if (auto text = found == pack->entries.end() ? std::nullopt : record_in(found->second, key)) return text;
  }
  if (auto text = record_in(read_carried(name), key)) return text;
  const fs::path path = cache_directory() / name;
  if (const auto remembered = unwritten_records().find(path)) return *remembered;
  return path.has_parent_path() ? record_in(read_trusted(path), key) : std::nullopt;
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
  cache_byte_limit();  // refuses a bad value whether or not this is a hit
  const fs::path path = cache_directory() / entry_name(key, kKernelExtension);
  std::optional<Binary> binary = path.has_parent_path() ? binary_in(read_trusted(path), key) : std::nullopt;
  if (!binary) return binary_in(read_carried(path.filename()), key);
  mark_used(path);
  return binary;
}

bool write_cached(std::string_view key, const Binary& binary) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return true;
  const CacheEntry entry = kernel_entry(key, binary);
  return publish(directory / entry.name, entry.bytes, cache_byte_limit());
}

std::optional<std::string> read_record(std::string_view key) {
  std::optional<std::string> text = find_record(key);
  if (text) note_used(record_entry(key, *text));
  return text;
}

std::string keep_record(std::string_view key, const std::string& text) {
  const CacheEntry entry = record_entry(key, text);
  const fs::path path = cache_directory() / entry.name;
  // A link fails where there is a file already. Only a damaged one is then replaced.
  const auto name_it = [&](const char* aside) {
    return link(aside, path.c_str()) == 0 || find_record(key) || std::rename(aside, path.c_str()) == 0;
  };
  if (path.has_parent_path()) write_whole(path.parent_path(), entry.bytes, name_it);
  if (!find_record(key)) unwritten_records().insert(path, std::make_shared<std::string>(text));
  return read_record(key).value_or(text);
}

fs::path keep_for_debugging(std::string_view contents, std::string_view extension) {
  // A small limit would evict the file before its compiler or its debugger has read it.
  const uint64_t limit = std::max(cache_byte_limit(), uint64_t{256} << 20);
  const fs::path directory = cache_directory();
  const fs::path path = fs::absolute(directory / entry_name(contents, extension));
  NVF_REQUIRE(!directory.empty() && publish(path, contents, limit),
              "kernel_lineinfo and kernel_debug keep each kernel's source in the cache folder, but '{}' cannot be "
              "written; set NVFUSER_CACHE_DIR",
              directory.string());
  return path;
}

}  // namespace nvfuser
