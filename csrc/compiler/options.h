#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "driver/compiling.h"
#include "ir/parameters.h"
#include "plan/constraints.h"
#include "target/target.h"

namespace nvfuser {

class History;

struct Options {
  /// If it is false, the fusion's own loop domains are lowered. Reductions across blocks and copies add kernels to
  /// those.
  bool auto_schedule = true;
  bool hardware_math = true;
  bool fma = true;
  /// A kernel may start while the one before it ends, on a GPU that can do that.
  bool early_starts = true;
  /// A large product may share a generated kernel with the work after it.
  bool fuse_matmul = true;
  /// The library may run such a product where it is expected to be quicker. Both names are upstream's.
  bool matmul_expr_eval = true;
  /// Scatters give the same bits on every run, whatever their indices. It is also set while the host asks for that.
  bool is_deterministic = false;
  /// The candidates for each kernel are timed, and the quickest is kept on disk.
  bool autotune = false;
  /// Calls bring only the few sizes of a model's layers, so each gets its own kernels however many there are.
  bool has_fixed_sizes = false;
  /// A general kernel stands in wherever one can, as it would once the lengths of rows had been seen to vary.
  bool prefers_general = false;
  bool kernel_lineinfo = false;
  bool kernel_debug = false;
  /// The caller never reads these inputs again, and no other tensor shares their memory, so an output may take it over.
  std::vector<int> spare_inputs;
  /// If it is set, kernels are planned for this GPU in place of the device.
  std::optional<Target> target;
  /// The choices that these fix hold for the first kernel alone.
  Constraints constraints;
  GraphChoices graph_choices;
  CompileParams compile_params;
  /// These are names as in NVFUSER_DUMP. Their stages go into Program::dump_text.
  std::set<std::string> dump;
  /// An executor sets it for each signature that it compiles. Without it, every kernel is lowered afresh.
  History* history = nullptr;
  /// If it is set, a kernel whose text it accepts is preferred to an equivalent one that would have to be compiled.
  std::function<bool(const std::string&)> is_built;

  DebugInfo debug_info() const {
    return kernel_debug ? DebugInfo::Full : kernel_lineinfo ? DebugInfo::Lines : DebugInfo::None;
  }

  MatmulPolicy matmul_policy() const;

  /// The defaults, as NVFUSER_ENABLE, NVFUSER_DISABLE and NVFUSER_DUMP change them.
  static Options from_environment();
};

}  // namespace nvfuser
