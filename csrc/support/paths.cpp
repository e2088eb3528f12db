#include "support/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "support/environment.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// An empty name is this user's. The result is empty if there is no such user.
std::string home_of(const std::string& user) {
  if (std::string home = environment("HOME"); user.empty() && !home.empty()) return home;
  std::vector<char> strings(1 << 16);
  passwd entry{};
  passwd* found = nullptr;
  if (user.empty()) {
    getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  return found ? found->pw_dir : "";
}

}  // namespace

std::filesystem::path with_home_expanded(const std::string& path, const char* setting) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string home = home_of(path.substr(1, end - 1));
  NVF_REQUIRE(!home.empty(), "{} is '{}', but '{}' names no home folder", setting, path, path.substr(0, end));
  return home + path.substr(end);
}

std::filesystem::path environment_path(const char* variable) {
  return with_home_expanded(environment(variable), variable);
}

}  // namespace nvfuser
