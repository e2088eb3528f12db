#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nvfuser {

/// The value of an environment variable, or "".
std::string environment(const char* variable);
/// The names in an environment variable, which commas or white space separate.
std::vector<std::string> environment_names(const char* variable);
bool environment_lists(const char* variable, std::string_view name);

}  // namespace nvfuser
