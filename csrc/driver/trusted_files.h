#pragma once

// A cache entry is code that we will run, so it must not come from a user who could have planted it.

#include <filesystem>
#include <string>

namespace nvfuser {

/// The result is empty unless it is a plain file of this user's, of root's, or of the owner of a lent folder.
///
/// A folder is lent if NVFUSER_CACHE_DIR names it, it is read-only to this process, and no stranger could have put it
/// there or can write to it. That is how an image holds a cache that another user has filled.
std::string read_trusted(const std::filesystem::path& path);

/// Why the entries of another user's folder are not read, with the remedy. It is empty if they are, or if there is no
/// such folder.
std::string why_not_read(const std::filesystem::path& directory);

}  // namespace nvfuser
