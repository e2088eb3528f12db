#include "driver/trusted_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/paths.h"
#include "support/require.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kOthersWrite = S_IWGRP | S_IWOTH;

bool is_ours(const struct stat& file) { return file.st_uid == geteuid() || file.st_uid == 0; }

bool is_allowed(const fs::path& path, int use) { return faccessat(AT_FDCWD, path.c_str(), use, AT_EACCESS) == 0; }

/// Returns a folder on this path, or on that of a link on the way, in which a stranger could have put the next one. It
/// starts at the root, so that no stranger can change what it has passed.
fs::path open_ancestor(const fs::path& absolute, uid_t owner) {
  if (!absolute.has_relative_path()) return {};
  fs::path above = absolute.parent_path();
  if (fs::path open = open_ancestor(above, owner); !open.empty()) return open;
  struct stat child{};
  struct stat parent{};
  if (lstat(absolute.c_str(), &child) != 0 || stat(above.c_str(), &parent) != 0) return above;
  // In a folder such as /tmp, anyone can take a name first, but nobody can replace what another has made.
  const bool is_shut = (parent.st_mode & kOthersWrite) == 0 || ((parent.st_mode & S_ISVTX) != 0 && is_ours(child));
  if (!is_shut || !(is_ours(parent) || parent.st_uid == owner)) return above;
  if (!S_ISLNK(child.st_mode)) return {};
  std::error_code failure;
  const fs::path target = fs::read_symlink(absolute, failure);
  return failure ? above : open_ancestor(above / target, owner);
}

/// The result is empty if the folder is lent.
std::string why_not_lent(const fs::path& directory, const struct stat& folder) {
  std::error_code failure;
  if (!fs::equivalent(directory, environment_path("NVFUSER_CACHE_DIR"), failure))
    return "NVFUSER_CACHE_DIR does not name it";
  const bool is_writable = (folder.st_mode & S_IWUSR) != 0 && is_allowed(directory, W_OK);
  if (is_writable || (folder.st_mode & kOthersWrite) != 0) return "it is not read-only; run `chmod -R a-w` on it";
  const fs::path named = fs::absolute(directory, failure);
  if (failure) return failure.message();
  const fs::path open = open_ancestor(named, folder.st_uid);
  return open.empty() ? "" : fmt::format("other users can write to {}; move it to a place such as /opt", open.string());
}

bool is_trusted(const fs::path& path, const struct stat& file) {
  if (is_ours(file)) return true;
  struct stat folder{};
  return (file.st_mode & kOthersWrite) == 0 && stat(path.parent_path().c_str(), &folder) == 0 &&
         folder.st_uid == file.st_uid && why_not_lent(path.parent_path(), folder).empty();
}

}  // namespace

std::string read_trusted(const fs::path& path) {
  constexpr off_t kMostBytes = 1 << 28;
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return "";
  std::string entry;
  if (struct stat file{};
      fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) && file.st_size <= kMostBytes && is_trusted(path, file)) {
    entry.resize(file.st_size);
    if (read(descriptor, entry.data(), entry.size()) != file.st_size) entry.clear();
  }
  close(descriptor);
  return entry;
}

std::string why_not_read(const fs::path& directory) {
  struct stat folder{};
  if (stat(directory.c_str(), &folder) != 0 || !S_ISDIR(folder.st_mode) || folder.st_uid == geteuid()) return "";
  std::error_code failure;
  const fs::directory_iterator first(directory, failure);
  if (failure || (first != fs::end(first) && !is_allowed(first->path(), R_OK)))
    return "it is private to another user, who can share it with `chmod -R a+rX`";
  const std::string reason = is_ours(folder) ? "" : why_not_lent(directory, folder);
  return reason.empty() ? "" : "it is another user's, and " + reason;
}

}  // namespace nvfuser
