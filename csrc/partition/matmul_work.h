#pragma once

#include <map>

#include "partition/segment.h"

namespace nvfuser {

/// One kernel's large products, and the epilogue that follows from them. Its indices are over the three symbols here.
struct MatmulWork {
  /// It counts through the whole batch.
  static constexpr Symbol kRow = "row";
  /// It counts along the columns, by `width`.
  static constexpr Symbol kVector = "vector";
  /// It numbers the bands of rows that have partial sums down the columns.
  static constexpr Symbol kBand = "band";
  /// A thread takes this many neighbouring columns.
  static constexpr int64_t kThreadColumns = 8;

  /// Some of a product's columns, as many as the epilogue has. The panels lie side by side in a tile, as a gate and its
  /// value do.
  struct Panel {
    NodeId matmul;
    int64_t first_column;
  };

  /// Neighbouring sums that the epilogue reads, in its own row. They lie in its own tile wherever `when` holds.
  struct Sums {
    size_t panel;
    /// It counts from the start of the panel, and is a multiple of `width`.
    Index column;
    Condition when;
  };

  /// An anchor, at each of `width` columns.
  struct Result {
    enum class Kind : uint8_t { Elements, AlongRow, DownColumn };

    NodeId node;
    Kind kind;
    /// For a reduction, these are its terms.
    std::vector<ValueId> values;
    std::vector<Index> offsets;
    /// Along a row, it combines this many columns.
    int64_t span = 0;
    bool is_stored = true;
  };

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t width = 0;
  /// A panel's width in a tile must be a multiple of this, for each thread to find what it needs there.
  int64_t least_panel = 0;
  std::vector<Panel> panels;
  Dataflow flow;
  std::vector<Sums> sums;
  /// For each Load of a product, this has its place in `sums`, and which of those it is.
  std::map<ValueId, std::pair<size_t, int64_t>> sum_places;
  /// Producers come first.
  std::vector<Result> results;
  /// The products and reductions, which the flow loads although the kernel computes them.
  std::vector<NodeId> held;
};

/// Works out the kernel whose anchors have this number, unless there can be none. Anchors that `is_stored` leaves out
/// are computed only where others need them.
std::optional<MatmulWork> matmul_work(const Graph& graph, int32_t kernel, const std::vector<bool>& is_anchor,
                                      const std::vector<bool>& is_stored);

Segment segment_of(const Graph& graph, const MatmulWork& work);

}  // namespace nvfuser
