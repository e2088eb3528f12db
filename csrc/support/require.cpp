#include "support/require.h"

#include <cstring>

namespace nvfuser {

void throw_error(fmt::string_view format, fmt::format_args args) { throw Error(fmt::vformat(format, args)); }

void throw_internal_error(const char* condition, const char* file, int line) {
  const char* in_project = std::strstr(file, "csrc/");
  throw InternalError(fmt::format("This is a bug in nvfuser, not in your program; please report it: `{}` at {}:{}",
                                  condition, in_project ? in_project : file, line));
}

}  // namespace nvfuser
