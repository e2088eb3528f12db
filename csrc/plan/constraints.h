#pragma once

// The one way to steer the planner. A user's edits, a retry after a spill and a tuner all come through here.

#include <map>
#include <optional>
#include <variant>

#include "plan/attention_choices.h"
#include "plan/choices.h"
#include "plan/matmul_choices.h"

namespace nvfuser {

/// A choice that may be fixed. If it cannot be honoured, the refusal calls it by `name`, which is the user's own.
template <class T>
struct Fixed {
  const char* name = "";
  std::optional<T> value;
};

struct PointwiseConstraints {
  const char* name = "";
  /// This many axes of the first result, outermost in memory first, are rows. With 0, each element is a row.
  Fixed<int64_t> row_axes;
  /// A block's threads take several rows.
  Fixed<bool> block_has_rows;
  Fixed<bool> folds_grid_y;
  /// The grid's x counts rows, and its y columns.
  Fixed<bool> has_rows_in_x;
  Fixed<int64_t> vector_width;
  /// Inner is along memory, and outer is from row to row.
  Fixed<int64_t> inner_unroll;
  Fixed<int64_t> outer_unroll;
  Fixed<int64_t> inner_threads;
  Fixed<int64_t> outer_threads;
};

struct ReductionConstraints {
  const char* name = "";
  Fixed<int64_t> vector_width;
  Fixed<int64_t> unroll;
  Fixed<int64_t> threads_per_row;
  Fixed<int64_t> threads_per_block;
  Fixed<int64_t> cluster_size;
  Fixed<bool> is_persistent;
  Fixed<int64_t> row_unroll;
};

/// A kernel with these is a large product's, whatever its sizes.
struct MatmulConstraints {
  /// These count rows and then columns.
  Fixed<std::pair<int64_t, int64_t>> tile;
  Fixed<std::pair<int64_t, int64_t>> cluster;
  /// The consumers play ping-pong.
  Fixed<bool> takes_turns;
  Fixed<int64_t> instruction_columns;
  Fixed<int64_t> stages;
  Fixed<int64_t> band;
  bool is_persistent = true;
};

/// The work that shares a launch with a kernel, its own included. Kernels that plan for this in place of their own
/// sizes make the same choices, and so have the same text.
struct BundleSize {
  int64_t elements = 0;
  int64_t most_in_one = 0;
};

/// What is asked of one kernel. The planner adapts its other choices to these.
struct Constraints {
  /// It fixes no choice, some, or all. Those are honoured or refused.
  std::variant<std::monostate, PointwiseConstraints, ReductionConstraints, MatmulConstraints, Choices, ProductChoices,
               MatmulChoices>
      fixed;
  /// The planner takes its candidate of this name, where it has one and nothing is fixed.
  std::string candidate;
  /// These hold for every kernel of attention.
  AttentionChoices attention;
  /// The unroll factor that the heuristics start from, or 0 for their own. Tests raise it for small tensors.
  int64_t unroll = 0;
  /// A thread needs this many registers, as a kernel that spilled has shown.
  int64_t least_registers = 0;
  /// A kernel with partial sums has spilled, so each thread gets fewer columns and more registers.
  bool has_register_pressure = false;
  /// The choices are for a general kernel, which passes no operand through shared memory.
  bool is_general = false;
  std::optional<BundleSize> bundle;

  /// Whether they come from a built-in scheduler's parameters, which describe a fusion of one kernel.
  bool is_edited() const {
    return std::holds_alternative<PointwiseConstraints>(fixed) || std::holds_alternative<ReductionConstraints>(fixed);
  }
};

/// The decisions that change the graph, and so come before any kernel's.
struct GraphChoices {
  /// Otherwise no reduction is cut in two, and pointwise work has only inner columns, as upstream's parameters assume.
  bool may_reorder = true;
  /// Outer reductions may join the kernel that reduces the same tensor along its rows.
  bool splits_column_sums = true;
  /// These overrule the options for some classes of products. See compiler/product_routes.h.
  std::map<size_t, MatmulPolicy> product_policies;
};

}  // namespace nvfuser
