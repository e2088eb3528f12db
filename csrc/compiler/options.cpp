#include "compiler/options.h"

#include "support/environment.h"

namespace nvfuser {

Options Options::from_environment() {
  const std::vector<std::string> dumps = environment_names("NVFUSER_DUMP");
  return {.hardware_math = !environment_lists("NVFUSER_DISABLE", "hardware_math"),
          .fma = !environment_lists("NVFUSER_DISABLE", "fma"),
          .early_starts = !environment_lists("NVFUSER_DISABLE", "early_starts"),
          .kernel_lineinfo = environment_lists("NVFUSER_ENABLE", "kernel_lineinfo"),
          .kernel_debug = environment_lists("NVFUSER_ENABLE", "kernel_debug"),
          .dump = {dumps.begin(), dumps.end()}};
}

}  // namespace nvfuser
