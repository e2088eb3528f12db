#pragma once

// Changes that a user makes to the planner's choices. Each has the name of its field in upstream/all_schedulers.h.

#include <variant>

#include "plan/workload.h"
#include "target/target.h"

namespace nvfuser {

struct Plan;

struct PointwiseEdits {
  /// This one is for `flatten`.
  std::optional<int64_t> break_point;
  std::optional<bool> split_block;
  std::optional<bool> split_grid_y_dim;
  std::optional<bool> flip_grid_binding;
  std::optional<int64_t> vectorization_factor;
  std::optional<int64_t> unroll_factor_inner;
  std::optional<int64_t> unroll_factor_outer;
  std::optional<int64_t> bdimx;
  std::optional<int64_t> bdimy;

  bool operator==(const PointwiseEdits&) const = default;
};

struct ReductionEdits {
  std::optional<int64_t> vectorization_factor;
  std::optional<int64_t> unroll_factor;
  std::optional<int64_t> threads_per_row;
  std::optional<int64_t> threads_per_block;
  std::optional<int64_t> cluster_size;
  std::optional<bool> is_resident;

  bool operator==(const ReductionEdits&) const = default;
};

using PlanEdits = std::variant<std::monostate, PointwiseEdits, ReductionEdits>;

/// Whether there is one kernel for edits to apply to: the first. Any others only add up its partial column totals.
bool has_one_main_kernel(const Graph& graph, const Partition& parts);

/// The planner's `plan` with these changes, and as few others as they need. Refuses, naming it, one that cannot be
/// made.
Plan edited(Plan plan, const PlanEdits& edits, const Graph& graph, const Workload& work, const Target& target);

}  // namespace nvfuser
