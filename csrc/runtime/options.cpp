#include "runtime/options.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "ir/require.h"

namespace nvfuser {
namespace {

/// Commas or white space separate them.
std::vector<std::string> names_in(const char* variable) {
  std::string list = environment(variable);
  if (list.empty()) return {};
  std::ranges::replace(list, ',', ' ');
  std::istringstream names(list);
  return {std::istream_iterator<std::string>(names), {}};
}

}  // namespace

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set one
  return value ? value : "";
}

bool environment_lists(const char* variable, std::string_view name) {
  const std::vector<std::string> names = names_in(variable);
  return std::ranges::find(names, name) != names.end();
}

Options Options::from_environment() {
  const std::vector<std::string> dumps = names_in("NVFUSER_DUMP");
  return {.hardware_math = !environment_lists("NVFUSER_DISABLE", "hardware_math"),
          .fma = !environment_lists("NVFUSER_DISABLE", "fma"),
          .kernel_lineinfo = environment_lists("NVFUSER_ENABLE", "kernel_lineinfo"),
          .kernel_debug = environment_lists("NVFUSER_ENABLE", "kernel_debug"),
          .dump = {dumps.begin(), dumps.end()}};
}

}  // namespace nvfuser
