#include "compiler/options.h"

#include "support/environment.h"

namespace nvfuser {

MatmulPolicy Options::matmul_policy() const {
  // The warpgroups of such a kernel trade registers, which needs optimised code and no limit on them.
  if (!fuse_matmul || kernel_debug || compile_params.maxrregcount != CompileParams().maxrregcount)
    return MatmulPolicy::Never;
  return matmul_expr_eval ? MatmulPolicy::WhereQuicker : MatmulPolicy::WherePossible;
}

Options Options::from_environment() {
  const std::vector<std::string> dumps = environment_names("NVFUSER_DUMP");
  return {.hardware_math = !environment_lists("NVFUSER_DISABLE", "hardware_math"),
          .fma = !environment_lists("NVFUSER_DISABLE", "fma"),
          .early_starts = !environment_lists("NVFUSER_DISABLE", "early_starts"),
          .fuse_matmul = !environment_lists("NVFUSER_DISABLE", "fuse_matmul"),
          .matmul_expr_eval = !environment_lists("NVFUSER_DISABLE", "matmul_expr_eval"),
          .autotune = environment_lists("NVFUSER_ENABLE", "autotune"),
          .kernel_lineinfo = environment_lists("NVFUSER_ENABLE", "kernel_lineinfo"),
          .kernel_debug = environment_lists("NVFUSER_ENABLE", "kernel_debug"),
          .dump = {dumps.begin(), dumps.end()}};
}

}  // namespace nvfuser
