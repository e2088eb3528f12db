#include "runtime/options.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>

#include "ir/require.h"

namespace nvfuser {

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): we never set one
  return value ? value : "";
}

bool environment_lists(const char* variable, std::string_view name) {
  std::string list = fmt::format(",{},", environment(variable));
  std::erase(list, ' ');
  return list.find(fmt::format(",{},", name)) != std::string::npos;
}

Options Options::from_environment() {
  std::string dumps = environment("NVFUSER_DUMP");
  std::ranges::replace(dumps, ',', ' ');
  std::istringstream names(dumps);
  return {.hardware_math = !environment_lists("NVFUSER_DISABLE", "hardware_math"),
          .fma = !environment_lists("NVFUSER_DISABLE", "fma"),
          .dump = {std::istream_iterator<std::string>(names), {}}};
}

}  // namespace nvfuser
