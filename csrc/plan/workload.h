#pragma once

#include <map>

#include "partition/partition.h"
#include "plan/family.h"

namespace nvfuser {

/// How a value varies, and when it can be computed.
struct Variation {
  bool by_row = false;
  bool by_column = false;
  /// How many reductions, one after another, it waits for.
  int phase = 0;
};

/// A maximum and a sum of exp(x - maximum), which one pass can make. Each thread makes both about a maximum of its
/// own, and those results are merged.
struct OnlinePair {
  ValueId maximum;
  ValueId sum;
  /// What `sum` adds up.
  ValueId term;
};

/// A mean and a sum of (x - mean)^2, which one pass can make by Welford's algorithm.
struct Moments {
  ValueId of;
  /// Absent where the definition divides a sum by the length of the row. That sum stays a plain total.
  std::optional<ValueId> mean;
  ValueId squares;
};

/// A segment as a matrix. Its parallel axes are flattened into rows and its reduced axes into columns, each
/// in the memory order of its largest tensors. With no reduction, a row is one element, unless operands disagree
/// on the order (the columns then run along the writes, and the rows along the `transposed` loads) or vectors would
/// straddle the ends of a long innermost axis, which is then the columns. Where many small operands repeat along
/// some outer axes, those are the columns.
struct Workload {
  static constexpr const char* kRow = "row";
  static constexpr const char* kColumn = "column";

  int64_t rows = 1;
  int64_t columns = 1;
  /// Whether no axis is reduced or scanned.
  bool is_pointwise = false;
  /// Whether neighbours in memory are in one row.
  bool columns_are_inner = false;
  /// Its indices are over the symbols kRow and kColumn, and its writes are those that reach memory.
  Dataflow flow;
  std::vector<Variation> variations;
  /// A workload with a scan has no reduction.
  std::optional<ValueId> scan;
  std::vector<ValueId> transposed;
  std::vector<OnlinePair> pairs;
  std::vector<Moments> moments;
  /// Values that one pass writes, each with the Load by which later passes read it back.
  std::map<ValueId, ValueId> read_back;
  /// With Partial values, how many blocks must share out the rows; otherwise 0.
  int64_t row_blocks = 0;

  bool is_per_element(const Write& write) const {
    return write.offset.mentions(kColumn) && flow[write.value].kind != FlowKind::Partial;
  }
  Family family() const;
  KernelKind kind() const { return {family(), std::ssize(passes()), scan.has_value()}; }
  bool writes_elements() const;
  /// Whether a reduction is part of an online pair or of some moments, and so has no plain total.
  bool is_online(ValueId reduction) const;
  bool has_online_reductions() const { return !pairs.empty() || !moments.empty(); }

  /// The values that each pass over the columns needs to finish: operands of reductions, and writes.
  std::vector<std::vector<ValueId>> passes() const;
  /// The values that `targets` are computed from, in order, not looking behind those that `stops` accepts.
  std::vector<ValueId> backward_slice(std::span<const ValueId> targets,
                                      const std::function<bool(ValueId)>& stops) const;
  /// The loads of single elements that one pass needs.
  std::vector<ValueId> element_loads(std::span<const ValueId> pass) const;
};

/// With a `break_point`, the rows of pointwise work are that many axes of its first result, outermost in memory first,
/// and the columns are the rest. 0 makes a row of each element. A scheduler's parameters can describe only pointwise
/// work whose columns are inner.
Workload flatten(const Graph& graph, const Partition& partition, const Segment& segment,
                 std::optional<int64_t> break_point = std::nullopt, bool is_for_scheduler = false);
int64_t break_point_of(const Graph& graph, const Workload& work);

std::vector<Variation> variations_of(const Dataflow& flow);

/// What the first of `passes` should leave in registers for the others, beyond its loads. They recompute the rest.
std::vector<ValueId> worth_keeping(const Graph& graph, const Workload& work,
                                   std::span<const std::vector<ValueId>> passes,
                                   const std::function<bool(ValueId)>& is_held);

/// For streamed rows: lets later passes read what an earlier one wrote, where that is less than it was made from.
void read_back_results(const Graph& graph, Workload& work);

/// Pairs the reductions that can be, which saves a pass for some more arithmetic. Returns whether there were any.
bool pair_reductions(const Graph& graph, Workload& work);

}  // namespace nvfuser
