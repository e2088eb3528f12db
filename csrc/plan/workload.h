#pragma once

#include "plan/partition.h"

namespace nvfuser {

/// How a value varies, and when it can be computed.
struct Variation {
  bool by_row = false;
  bool by_column = false;
  /// How many reductions, one after another, it waits for.
  int phase = 0;
};

/// A segment as a matrix. Its parallel axes are flattened into rows and its reduced axes into columns, each
/// in the memory order of its largest tensors. With no reduction, a row is one element.
struct Workload {
  static constexpr const char* kRow = "row";
  static constexpr const char* kColumn = "column";

  int64_t rows = 1;
  int64_t columns = 1;
  /// Whether neighbours in memory are in one row.
  bool columns_are_inner = false;
  /// Its indices are over the symbols kRow and kColumn, and its writes are those that reach memory.
  Dataflow flow;
  std::vector<Variation> variations;
  /// A workload with a scan has no reduction.
  std::optional<ValueId> scan;

  /// The values that each pass over the columns needs to finish: operands of reductions, and writes.
  std::vector<std::vector<ValueId>> passes() const;
  /// The values that `targets` are computed from, in order, not looking behind those that `stops` accepts.
  std::vector<ValueId> cone(std::span<const ValueId> targets, const std::function<bool(ValueId)>& stops) const;
  /// The loads of single elements that one pass needs.
  std::vector<ValueId> element_loads(std::span<const ValueId> pass) const;
};

Workload flatten(const Graph& graph, const Partition& partition, const Segment& segment);

}  // namespace nvfuser
