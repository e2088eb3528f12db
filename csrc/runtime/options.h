#pragma once

#include <optional>
#include <set>
#include <string>

#include "ir/parameters.h"
#include "plan/plan.h"

namespace nvfuser {

struct Options {
  /// Otherwise the fusion's own loop domains are lowered, as one kernel.
  bool auto_schedule = true;
  bool hardware_math = true;
  bool fma = true;
  /// Plans for this in place of the device.
  std::optional<Target> target;
  PlanHints hints;
  CompileParams compile_params;
  /// Names as in NVFUSER_DUMP, whose stages go into Program::dump_text.
  std::set<std::string> dump;

  /// The defaults, less what NVFUSER_DISABLE names, and with what NVFUSER_DUMP does.
  static Options from_environment();
};

/// The value of an environment variable, or "".
std::string environment(const char* variable);
/// Whether the list in an environment variable holds `name`.
bool environment_lists(const char* variable, std::string_view name);

}  // namespace nvfuser
