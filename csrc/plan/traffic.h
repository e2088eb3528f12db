#pragma once

#include "plan/workload.h"

namespace nvfuser {

/// What a workload asks of memory, for each of its elements.
class Traffic {
 public:
  Traffic(const Graph& graph, const Workload& work);

  /// The bytes of the widest element that streams through.
  int64_t widest() const { return widest_; }
  int64_t read_bytes() const { return std::max(read_bytes_, widest_); }
  /// The bytes read and written, counting each tensor once.
  int64_t distinct_bytes() const;
  /// The bytes that more than one pass reads.
  int64_t kept_bytes() const { return kept_bytes_; }
  /// Whether it draws random numbers.
  bool draws() const { return draws_; }

  /// The widest vector along a symbol that most of the bytes can be moved in.
  int64_t width_along(Symbol symbol, int64_t extent) const;
  /// Whether most of the bytes can be moved in vectors of this width.
  bool suits_vectors(Symbol symbol, int64_t extent, int64_t width, bool of_transposed = false) const;
  /// Returns the widest vector for the loads that are read down the rows.
  int64_t transposed_width() const;
  /// The offset of the main stream, if its rows start off vector boundaries but are otherwise contiguous.
  std::optional<Index> misaligned_rows() const;
  /// The loads of large operands whose neighbours in memory are in neighbouring rows.
  std::vector<ValueId> loads_down_rows() const;
  /// How many of a row's elements lie together in the main stream, if that is not all of them.
  std::optional<int64_t> run_in_row() const;
  /// Whether an operand of flat pointwise work starts again within some vectors, so that its elements are loaded
  /// singly.
  bool wraps_within(int64_t width) const;
  /// Whether a load is of a large tensor, and each thread's vectors of it are aligned.
  bool is_aligned_stream(ValueId load, int64_t row_width, int64_t column_width,
                         const std::optional<Index>& peeled_for) const;

 private:
  /// A tensor that is touched once for each element.
  struct Stream {
    const Node* node;
    const Index* offset;
    bool is_write;
    bool is_transposed;
    /// For the pieces of a cat, this counts them all.
    int64_t elements;
  };

  int64_t best_width(Symbol symbol, int64_t extent, bool of_transposed) const;

  const Workload& work_;
  /// Writes come first.
  std::vector<Stream> streams_;
  int64_t widest_ = 1;
  int64_t read_bytes_ = 0;
  int64_t kept_bytes_ = 0;
  bool draws_ = false;
};

}  // namespace nvfuser
