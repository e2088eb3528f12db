#pragma once

#include <filesystem>
#include <string>

namespace nvfuser {

/// Expands a leading `~` or `~user`, as a shell does but a Dockerfile, an IDE or `os.environ` does not.
/// An error names the `setting` that held it.
std::filesystem::path with_home_expanded(const std::string& path, const char* setting);

/// The path in an environment variable, expanded; empty if it is not set.
std::filesystem::path environment_path(const char* variable);

}  // namespace nvfuser
