#include "driver/cache_eviction.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

/// The running total, locked for as long as this lives. If it cannot be opened or locked, the write scans.
class Usage {
 public:
  explicit Usage(const fs::path& directory)
      : descriptor_(open((directory / "kernels.usage").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)) {
    // A process that was stopped while it held the lock must not stop the others.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      if (std::chrono::steady_clock::now() > deadline) close(std::exchange(descriptor_, -1));
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  Usage(const Usage&) = delete;
  Usage& operator=(const Usage&) = delete;
  ~Usage() {
    if (descriptor_ < 0) return;
    flock(descriptor_, LOCK_UN);  // closing would not release it if another thread had forked
    close(descriptor_);
  }

  std::optional<uint64_t> read() const {
    Record record{};
    if (pread(descriptor_, &record, sizeof record, 0) != sizeof record || record[0] != ~record[1]) return std::nullopt;
    return record[0];
  }

  void write(uint64_t bytes) const {
    const Record record{bytes, ~bytes};
    [[maybe_unused]] const ssize_t written = pwrite(descriptor_, &record, sizeof record, 0);
  }

 private:
  /// The total and its complement, which shows damage.
  using Record = std::array<uint64_t, 2>;
  int descriptor_;
};

bool is_entry(std::string_view name) {
  constexpr std::array kExtensions = {".kernel", ".cu", ".cpp", ".so", kRecordExtension};
  return name.find_first_not_of("0123456789abcdef") == 16 && std::ranges::count(kExtensions, name.substr(16)) != 0;
}

/// Recognises the names that mkstemp gives.
bool is_partial(std::string_view name) {
  constexpr std::string_view kPrefix = "partial-";
  return name.starts_with(kPrefix) && name.size() == kPrefix.size() + 6 &&
         std::ranges::all_of(name.substr(kPrefix.size()), [](unsigned char c) { return std::isalnum(c) != 0; });
}

struct Entry {
  fs::file_time_type used;
  uint64_t bytes;
  fs::path path;

  bool is_record() const { return path.extension() == kRecordExtension; }
};

/// Lists the entries, and deletes what killed writers left behind.
std::vector<Entry> scan(const fs::path& directory) {
  const auto abandoned_before = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::vector<Entry> entries;
  std::error_code ended;
  for (fs::directory_iterator file(directory, ended); !ended && file != fs::end(file); file.increment(ended)) {
    const std::string name = file->path().filename();
    std::error_code gone;
    if (!(is_entry(name) || is_partial(name)) || !fs::is_regular_file(file->symlink_status(gone))) continue;
    const fs::file_time_type used = file->last_write_time(gone);
    if (gone) continue;
    if (is_partial(name)) {
      if (used < abandoned_before) fs::remove(file->path(), gone);
    } else if (const uint64_t bytes = file->file_size(gone); !gone) {
      entries.push_back({used, bytes, file->path()});
    }
  }
  return entries;
}

/// Returns the bytes that remain. It leaves an eighth of the limit free, so that the next scan is many writes away.
uint64_t evict(const fs::path& directory, uint64_t limit) {
  std::vector<Entry> entries = scan(directory);
  std::erase_if(entries, std::mem_fn(&Entry::is_record));
  uint64_t total = 0;
  for (const Entry& entry : entries) total += entry.bytes;
  if (total <= limit) return total;
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total <= limit - limit / 8) break;
    std::error_code failure;
    fs::remove(entry.path, failure);
    if (!failure) total -= entry.bytes;
  }
  return total;
}

}  // namespace

void account_and_evict(const fs::path& directory, uint64_t added_bytes, uint64_t limit) {
  const Usage usage(directory);
  const std::optional<uint64_t> before = usage.read();
  usage.write(before && *before + added_bytes <= limit ? *before + added_bytes : evict(directory, limit));
}

CacheContents cache_contents(const fs::path& directory) {
  CacheContents contents;
  for (const Entry& entry : scan(directory)) {
    ++(entry.is_record()                     ? contents.records
       : entry.path.extension() == ".kernel" ? contents.kernels
                                             : contents.debugging_files);
    contents.bytes += entry.is_record() ? 0 : entry.bytes;
  }
  return contents;
}

void clear_cache(const fs::path& directory) {
  const Usage usage(directory);
  usage.write(evict(directory, 0));
  for (const Entry& entry : scan(directory)) {
    std::error_code ignored;
    if (entry.is_record()) fs::remove(entry.path, ignored);
  }
}

}  // namespace nvfuser
