#pragma once

#include <map>

#include "graph/piece_table.h"
#include "partition/partition.h"
#include "plan/constraints.h"
#include "plan/family.h"

namespace nvfuser {

/// A multiple of this many elements is a whole number of vectors, in any type of 16 bits or more.
constexpr int64_t kWholeVectors = 8;

/// How a value varies, and when it can be computed.
struct Variation {
  bool by_row = false;
  bool by_column = false;
  /// How many reductions, one after another, it waits for.
  int phase = 0;
};

/// An online softmax: a maximum and a sum of exp(x - maximum), which one pass can make. Each thread makes both about a
/// maximum of its own, and those results are merged.
struct OnlineSoftmax {
  static constexpr int64_t kFields = 2;

  ValueId maximum;
  ValueId sum;
  /// What `sum` adds up.
  ValueId term;
};

/// A mean and a sum of (x - mean)^2, which one pass can make by Welford's algorithm.
struct Moments {
  static constexpr int64_t kFields = 3;

  ValueId of;
  /// It is absent where the definition divides a sum by the length of the row. That sum keeps a plain accumulator.
  std::optional<ValueId> mean;
  ValueId squares;
};

/// The accumulator of a mean has this many fields, as the two above have theirs. See device/average.cuh.
constexpr int64_t kAverageFields = 3;

/// A segment as a matrix. Its parallel axes are flattened into rows and its reduced axes into columns, each
/// in the memory order of its largest tensors. With no reduction, a row is one element, unless operands disagree
/// on the order (the columns then run along the writes, and the rows along the `transposed` loads) or vectors would
/// straddle the ends of a long innermost axis, which is then the columns. Where many small operands repeat along
/// some outer axes, those are the columns.
struct Workload {
  static constexpr Symbol kRow = "row";
  static constexpr Symbol kColumn = "column";

  Traced rows = 1;
  Traced columns = 1;
  /// Whether no axis is reduced or scanned.
  bool is_pointwise = false;
  /// Whether neighbours in memory are in one row.
  bool columns_are_inner = false;
  /// A vector holds a multiple of this many neighbours, which VectorReduce values combine.
  int64_t least_vector_width = 1;
  /// Its indices are over the symbols kRow and kColumn, and its writes are those that reach memory.
  Dataflow flow;
  std::vector<Variation> variations;
  /// A workload with a scan has no reduction.
  std::optional<ValueId> scan;
  std::vector<ValueId> transposed;
  std::vector<OnlineSoftmax> softmaxes;
  std::vector<Moments> moments;
  /// Values that one pass writes, each with the Load by which later passes read it back.
  std::map<ValueId, ValueId> read_back;
  /// With Partial values, this many blocks must share out the rows. Otherwise it is 0.
  int64_t row_blocks = 0;
  /// Loads that read many pieces of a cat. The node of such a load is only the first of those.
  std::map<ValueId, PieceTable> tables;

  bool is_per_element(const Write& write) const;
  /// The first pass that has both its value and its address.
  size_t phase_of(const Write& write) const;
  Family family() const;
  KernelKind kind() const { return {family(), std::ssize(passes()), scan.has_value()}; }
  bool writes_elements() const;
  /// Such a load comes from the cache, so a kernel need not hold it in registers for long.
  bool is_shared_by_rows(ValueId load) const {
    return variations[load].by_column && !variations[load].by_row && rows > 1;
  }
  /// Whether a reduction is part of an online softmax or of Welford's algorithm, and so has no plain accumulator.
  bool is_online(ValueId reduction) const;
  bool has_online_reductions() const { return !softmaxes.empty() || !moments.empty(); }

  /// The values that each pass over the columns needs to finish: operands of reductions, and writes.
  std::vector<std::vector<ValueId>> passes() const;
  /// The values that `targets` are computed from, in order, not looking behind those that `stops` accepts.
  std::vector<ValueId> backward_slice(std::span<const ValueId> targets,
                                      const std::function<bool(ValueId)>& stops) const;
  /// The loads of single elements that one pass needs.
  std::vector<ValueId> element_loads(std::span<const ValueId> pass) const;
};

/// Of the constraints, it reads only `PointwiseConstraints::row_axes`.
Workload flatten(const Graph& graph, const Partition& partition, const Segment& segment,
                 const GraphChoices& choices = {}, const Constraints& constraints = {});
/// How many axes of the first result are the rows of pointwise work, or 0 if each element is a row.
int64_t row_axes_of(const Graph& graph, const Workload& work);

std::vector<Variation> variations_of(const Dataflow& flow);

/// How many neighbours have the same offset, as the symbol `element` counts up to `width`. It is a power of two.
int64_t elements_sharing(const Index& offset, Symbol element, int64_t width);

/// What each pass of a persistent kernel should leave in registers, beyond its loads. Later ones recompute the rest.
std::vector<std::vector<ValueId>> values_to_keep(const Graph& graph, const Workload& work);

/// Lets later passes over a streamed row read what an earlier one wrote, where that is less than it was made from.
void read_back_results(const Graph& graph, Workload& work);

/// Joins chained reductions by online softmax or Welford's algorithm, which saves a pass for some more arithmetic.
/// Returns whether there were any.
bool join_online_reductions(const Graph& graph, Workload& work);

}  // namespace nvfuser
