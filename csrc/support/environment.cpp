#include "support/environment.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

namespace nvfuser {

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set one
  return value ? value : "";
}

std::vector<std::string> environment_names(const char* variable) {
  std::string list = environment(variable);
  if (list.empty()) return {};
  std::ranges::replace(list, ',', ' ');
  std::istringstream names(list);
  return {std::istream_iterator<std::string>(names), {}};
}

bool environment_lists(const char* variable, std::string_view name) {
  const std::vector<std::string> names = environment_names(variable);
  return std::ranges::find(names, name) != names.end();
}

}  // namespace nvfuser
