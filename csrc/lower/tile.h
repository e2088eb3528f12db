#pragma once

#include "lower/all_reduce.h"
#include "plan/plan.h"

namespace nvfuser::kir {

/// The loops that a buffer or a statement spans.
struct Span {
  bool rows = false;
  bool columns = false;
  bool elements = false;
  /// This many neighbours in a vector have one element between them.
  int64_t sharing = 1;
};

constexpr Span kPerRow{.rows = true, .elements = true};
constexpr Span kPerColumn{.columns = true, .elements = true};
constexpr Span kPerElement{true, true, true};

/// It counts the elements of a vector.
constexpr Symbol kElement = "element";

/// One element of a thread's share.
struct Point {
  Index row_step;
  Index column_step;
  /// These are the coordinates of the vector's first element.
  Index row;
  Index column;
  Index element;
  /// It is a single element from the ends of a peeled row, and `column_step` counts those.
  bool is_edge = false;
};

/// One iteration of a loop over tiles.
struct Iteration {
  Index number;
  /// This is the tile's position among the block's own, which differs from `number` when going backwards.
  Index position;
  /// The rows or columns from one of the block's tiles to its next.
  Number stride;
  bool is_backwards = false;
};

/// A thread's share of a plan's current tile: its loops, its coordinates, and which of them exist.
class Tile {
 public:
  using Visit = std::function<void(const Point&)>;

  /// Names the thread and block indices.
  Tile(Builder& builder, const Plan& plan);

  /// Runs `body` for each stretch of rows that this block takes.
  void for_each_row_tile(const std::function<void()>& body);
  /// Runs `body` for each stretch of the current rows' columns that this block takes.
  void for_each_column_tile(bool backwards, const std::function<void()>& body);
  /// Runs `body` for only the first iteration of that loop.
  void at_first_column_tile(bool backwards, const std::function<void()>& body);
  /// Runs `body` for the first tile, in the plan's early blocks. Call it before any loop over tiles.
  void at_early_tile(const std::function<void()>& body);
  void for_each_vector(Span span, const Visit& body);
  /// Deals a tile of single columns out afresh, in stretches of at most `length`. `body` gets the start of each.
  void for_each_stretch(Span span, int64_t length, const Visit& body);
  void for_each_element(Span span, Point vector, LoopKind kind, const Visit& body);
  /// Deals the whole tile out afresh, with neighbouring threads and vectors of `width` elements going down the rows.
  /// `body` gets the number of the vector, and its first row and its column within the tile.
  void for_each_vector_down_rows(int64_t width,
                                 const std::function<void(const Index&, const Index&, const Index&)>& body);

  /// Deals the tile's rows out afresh, as one run of vectors of `width` elements. `body` gets the number of an element
  /// among the thread's, its offset in the run, and its offset in the tensor.
  void for_each_element_of_run(int64_t width,
                               const std::function<void(const Index&, const Index&, const Index&)>& body);
  /// How many elements a thread gets of that.
  int64_t elements_of_run(int64_t width) const;
  Index within_run(const Point& point) const;

  int64_t width(Span span) const;
  int64_t elements(Span span) const;
  /// Counts those of the elements that are in vectors, which come first.
  int64_t vector_elements(Span span) const;
  /// The place of a point in a local buffer of this span.
  Index slot(Span span, const Point& point) const;
  Substitution symbols_at(const Point& point) const;
  /// A point's row and column within the tile, and the tile's own.
  std::pair<Index, Index> within_tile(const Point& point) const;
  std::pair<Index, Index> origin() const { return {row_origin_, column_origin_}; }
  /// The same offset, written so that its alignment shows if peeling gave it one.
  Index realigned(const Index& offset) const;
  /// The same for an index that divides such an offset, as that of a random draw does.
  Index realigned_within(const Index& index) const;
  /// For each value of the workload, whether the elements of a vector differ in it.
  std::vector<bool> element_variation() const;

  /// How many neighbours in a vector are alike in an index.
  int64_t sharing_in(const Index& index) const;

  bool has_partial_vectors() const;
  /// For a vector, it tests whether any element is inside.
  Condition is_inside(Span span, Point point) const;
  Condition is_wholly_inside(Span span, Point vector) const;

  /// Whether this is the one thread that writes the results of its row, or of its column.
  Condition leads_row() const;
  Condition leads_column() const { return Condition::below(row_thread_, 1); }
  /// Whether this thread is the first in the grid of those that have the same points of a span.
  Condition leads(Span span) const;
  /// It leaves out the grid.
  LaunchShape launch() const;
  /// Where this block is in the grid of a reduction.
  GridPlace place() const { return {block_, column_block_, row_blocks_ * plan_.blocks_per_row}; }
  /// Whether this launch of the kernel makes that pass, given that it makes no earlier one.
  Condition is_launch(int pass) const { return Condition::always_tested({launch_, pass + 1}); }
  /// Returns the iteration of the innermost loop over tiles.
  const Iteration& iteration() const { return iteration_; }
  const Index& thread() const { return thread_; }
  const Index& column_block() const { return column_block_; }
  const Plan& plan() const { return plan_; }

 private:
  /// In a general kernel, a multiple of a number of threads is an argument.
  Number by_threads(int64_t number) const { return plan_.most_threads ? Number::dynamic(number) : number; }
  /// Replaces the row and the column by those of any element of any vector.
  Substitution at_any_element() const;
  /// How many single elements of a peeled row each thread may have.
  int64_t edge_steps() const;
  void for_each_edge(const Visit& body);
  void for_column_tiles(Number count, bool backwards, const std::function<void()>& body);
  Index first_row_origin();
  /// The names that these declare start with `prefix`.
  void enter_rows(const Index& origin, const std::string& prefix = "");
  void enter_columns(const Index& origin, const std::string& prefix = "");
  Index row_at(const Point& point) const;
  Index column_at(const Point& point) const;

  Builder& builder_;
  const Workload& work_;
  const Plan& plan_;
  Traced row_blocks_;
  Iteration iteration_;
  Index thread_;
  Index block_;
  Index column_block_;
  Index launch_;
  Index row_thread_;
  Index column_thread_;
  Index row_origin_;
  Index column_origin_;
  Index first_row_;
  Index first_column_;
  /// For a peeled row, these are where it starts in memory, its first vector boundary, and the distance between.
  Index row_start_;
  Index boundary_;
  Index head_;
};

}  // namespace nvfuser::kir
