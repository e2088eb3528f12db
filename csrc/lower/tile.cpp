#include "lower/tile.h"

#include <algorithm>

#include "support/require.h"

namespace nvfuser::kir {

Tile::Tile(Builder& builder, const Plan& plan)
    : builder_(builder),
      work_(plan.work),
      plan_(plan),
      row_blocks_(row_blocks_of(work_, plan)),
      thread_(builder.let_builtin("thread", "threadIdx.x", std::max(plan.threads(), plan.most_threads))) {
  if (plan.most_threads) {
    // These are not index expressions, which would be simplified differently for each number of threads.
    const std::vector<Value> operands{index_value(thread_), opaque_size("group", plan.columns.threads),
                                      opaque_size("bits", std::countr_zero<uint64_t>(plan.columns.threads))};
    const Range range{0, plan.most_threads - 1};
    row_thread_ = builder.let_computed("group", call("{0} >> {2}", DataType::Null, operands), range);
    column_thread_ = builder.let_computed("member", call("{0} & ({1} - 1)", DataType::Null, operands), range);
  } else {
    row_thread_ = digit(thread_, column_group(work_, plan).stride, plan.rows.threads);
    column_thread_ = digit(thread_, row_group(work_, plan).stride, plan.columns.threads);
  }
  if (!is_pointwise_in_rows(work_)) {
    block_ = builder.let_builtin(kBlockSymbol, "blockIdx.x", row_blocks_);
    if (plan.blocks_per_row > 1) column_block_ = builder.let_builtin("column_block", "blockIdx.y", plan.blocks_per_row);
    if (plan.split == Split::Grid) launch_ = Index::symbol(kLaunchSymbol, {0, plan.launches() - 1});
  } else if (plan.grid_order != GridOrder::Flat) {
    const std::array<Traced, 3> grid = grid_of(work_, plan);
    const Index x = builder.let_builtin("tile_x", "blockIdx.x", grid[0]);
    Index y = builder.let_builtin("tile_y", "blockIdx.y", grid[1]);
    if (plan.folds_grid_y) y += builder.let_builtin("tile_z", "blockIdx.z", grid[2]) * Number::dynamic(grid[1]);
    block_ = plan.grid_order == GridOrder::RowsInX ? x : y;
    column_block_ = plan.grid_order == GridOrder::RowsInX ? y : x;
  } else {
    // Blocks that run together should be neighbours in what they write.
    const Index tile = builder.let_builtin("tile", "blockIdx.x", row_blocks_ * plan.blocks_per_row);
    block_ = builder.let_index(kBlockSymbol, tile / Number::dynamic(plan.blocks_per_row));
    column_block_ = builder.let_index("column_block", tile % Number::dynamic(plan.blocks_per_row));
  }
  if (plan.is_persistent) enter_columns(column_block_ * plan.columns.tile());
  if (!work_.row_blocks) enter_rows(first_row_origin());
}

Condition Tile::leads_row() const { return Condition::below(column_thread_, 1) & Condition::below(column_block_, 1); }

Condition Tile::leads(Span span) const {
  return (span.columns ? Condition() : leads_row()) &
         (span.rows ? Condition() : leads_column() & Condition::below(block_, 1));
}

LaunchShape Tile::launch() const {
  return {.threads = plan_.threads(),
          .cluster = plan_.split == Split::Cluster ? plan_.blocks_per_row : 1,
          .launches = plan_.launches(),
          .ends_unsplit = plan_.split == Split::Grid && plan_.launches() > std::ssize(work_.passes()),
          .uses_dependent_launch = plan_.uses_dependent_launch,
          .fills_sm = plan_.fills_sm,
          .blocks_per_sm = plan_.blocks_per_sm,
          .block_yz = {(work_.columns_are_inner ? plan_.rows : plan_.columns).threads, 1},
          .most_threads = plan_.most_threads};
}

void Tile::enter_rows(const Index& origin, const std::string& prefix) {
  row_origin_ = origin;
  first_row_ = builder_.let_index(prefix + (plan_.rows.unroll == 1 || !prefix.empty() ? "row" : "first_row"),
                                  origin + row_thread_ * plan_.rows.vector_width);
  if (!plan_.peeled_for) return;
  const int64_t width = plan_.columns.vector_width;
  row_start_ = plan_.peeled_for->substitute({{Workload::kRow, first_row_}, {Workload::kColumn, 0}});
  // It is not an index expression, which would be simplified differently for each remainder of the row's length.
  builder_.add(
      Let{prefix + "head", call(fmt::format("-({{0}}) & {}", width - 1), DataType::Null, {index_value(row_start_)})});
  head_ = Index::symbol(prefix + "head", {0, width - 1});
  builder_.add(Let{prefix + "boundary", index_value(row_start_ + head_)});
  boundary_ = Index::symbol(prefix + "boundary", (row_start_ + head_).range(), width);
}

void Tile::enter_columns(const Index& origin, const std::string& prefix) {
  column_origin_ = origin;
  first_column_ =
      builder_.let_index(prefix + (plan_.columns.unroll == 1 || !prefix.empty() ? "column" : "first_column"),
                         origin + column_thread_ * plan_.columns.vector_width);
}

Index Tile::first_row_origin() {
  const int64_t rows = plan_.rows.tile();
  if (!plan_.most_threads) return block_ * rows;
  const Value origin = call("{0} * {1}", DataType::Null, {index_value(block_), opaque_size("rows", rows)});
  return builder_.let_computed("origin", origin, (block_ * rows).range());
}

void Tile::at_early_tile(const std::function<void()>& body) {
  const Value test = call("block_number() >= {0}", DataType::Null, {opaque_size("early", plan_.early_blocks)});
  Condition is_early = Condition::below(builder_.let_computed("is_late", test, {0, 1}), 1);
  if (plan_.split == Split::Grid) is_early &= is_launch(0);
  builder_.guard(is_early, [&] {
    if (work_.row_blocks) enter_rows(first_row_origin(), "l2_");
    if (!plan_.is_persistent) enter_columns(column_block_ * plan_.columns.tile(), "l2_");
    body();
  });
}

void Tile::for_each_row_tile(const std::function<void()>& body) {
  if (!work_.row_blocks) return body();
  const Number stride = Number::dynamic(row_blocks_) * plan_.rows.tile();
  builder_.strided_loop("row_iteration", 0, Number::dynamic(ceil_div(work_.rows, stride.value)), 1,
                        [&](const Index& row_iteration) {
                          iteration_ = {row_iteration, row_iteration, stride};
                          enter_rows(row_iteration * stride + block_ * plan_.rows.tile());
                          body();
                        });
}

void Tile::for_each_column_tile(bool backwards, const std::function<void()>& body) {
  if (plan_.is_persistent) return body();
  for_column_tiles(Number::dynamic(plan_.column_iterations()), backwards, body);
}

void Tile::at_first_column_tile(bool backwards, const std::function<void()>& body) {
  for_column_tiles(1, backwards, body);
}

void Tile::for_column_tiles(Number count, bool backwards, const std::function<void()>& body) {
  const int64_t tile = plan_.columns.tile();
  const Number stride =
      (plan_.split == Split::Grid ? Number::dynamic(plan_.blocks_per_row) : plan_.blocks_per_row) * tile;
  const Traced iterations = plan_.column_iterations();
  builder_.strided_loop("iteration", 0, count, 1, [&](const Index& iteration) {
    iteration_ = {iteration, iteration, stride, backwards};
    if (backwards) {
      builder_.add(Let{"mirrored", index_value(Index(Number::dynamic(iterations)) - iteration - 1)});
      iteration_.position = Index::symbol("mirrored", iteration.range());
    }
    enter_columns(iteration_.position * stride + column_block_ * tile);
    body();
  });
}

void Tile::for_each_vector(Span span, const Visit& body) {
  const auto along = [&](bool spans, const char* name, const Tiling& tiling, const Index& first, const auto& inner) {
    if (!spans || tiling.unroll == 1) return inner(Index(), first);
    builder_.loop(fmt::format("{}_step", name), tiling.unroll, LoopKind::Unrolled, [&](const Index& step) {
      const Index position = first + step * by_threads(tiling.stride());
      // A name would hide from the simplifier that the iterations advance by whole runs.
      inner(step, tiling.idle ? position : builder_.let_index(name, position));
    });
  };
  along(span.rows, "row", plan_.rows, first_row_, [&](const Index& row_step, const Index& row) {
    along(span.columns, "column", plan_.columns, first_column_,
          [&](const Index& column_step, const Index& column) { body({row_step, column_step, row, column}); });
  });
  if (span.columns && plan_.peeled_for) for_each_edge(body);
}

void Tile::for_each_stretch(Span span, int64_t length, const Visit& body) {
  const int64_t steps = ceil_div(plan_.columns.unroll, length);
  for_each_vector({.rows = span.rows}, [&](Point point) {
    builder_.loop("column_step", steps, LoopKind::Unrolled, [&](const Index& step) {
      point.column =
          column_origin_ + (column_thread_ + step * plan_.columns.threads) * ceil_div(plan_.columns.unroll, steps);
      body(point);
    });
  });
}

int64_t Tile::edge_steps() const {
  return plan_.peeled_for ? ceil_div(2 * (plan_.columns.vector_width - 1), plan_.columns.threads) : 0;
}

void Tile::for_each_edge(const Visit& body) {
  builder_.loop("edge_step", edge_steps(), LoopKind::Unrolled, [&](const Index& step) {
    const Index number = column_thread_ + step * by_threads(plan_.columns.threads);
    const std::string name = builder_.fresh_name("edge");
    builder_.add(
        Let{name, call(fmt::format("edge_column<{}>({{0}}, {{1}}, {{2}})", plan_.columns.vector_width), DataType::Null,
                       {index_value(number), index_value(head_), index_value(Number::dynamic(work_.columns))})});
    body({.column_step = step,
          .row = first_row_,
          .column = Index::symbol(name, {0, work_.columns + number.range().max}),
          .is_edge = true});
  });
}

void Tile::for_each_element(Span span, Point vector, LoopKind kind, const Visit& body) {
  builder_.loop(kElement, vector.is_edge ? 1 : width(span), kind, [&](const Index& element) {
    vector.element = element * span.sharing;
    body(vector);
  });
}

void Tile::for_each_vector_down_rows(int64_t width,
                                     const std::function<void(const Index&, const Index&, const Index&)>& body) {
  const int64_t down = plan_.rows.tile() / width;
  const int64_t across = plan_.threads() / down;
  NVF_ENSURE(across * down == plan_.threads());
  builder_.loop("step", ceil_div(columns_spanned(plan_), across), LoopKind::Unrolled, [&](const Index& step) {
    const Index column = thread_ / down + step * across;
    builder_.guard(Condition::below(column, columns_spanned(plan_)),
                   [&] { body(step, thread_ % down * width, column); });
  });
}

void Tile::for_each_element_of_run(int64_t width,
                                   const std::function<void(const Index&, const Index&, const Index&)>& body) {
  const Number columns = Number::dynamic(work_.columns);
  builder_.loop("step", elements_of_run(width) / width, LoopKind::Unrolled, [&](const Index& step) {
    const Index first = (thread_ + step * plan_.threads()) * width;
    builder_.guard(Condition::always_tested({first, columns * plan_.rows.tile()}), [&] {
      builder_.loop("element", width, LoopKind::Vector, [&](const Index& element) {
        body(step * width + element, first + element, row_origin_ * columns + first + element);
      });
    });
  });
}

int64_t Tile::elements_of_run(int64_t width) const { return round_up(plan_.rows.unroll * plan_.columns.unroll, width); }

Index Tile::within_run(const Point& point) const {
  const auto [down, across] = within_tile(point);
  return down * Number::dynamic(work_.columns) + across;
}

int64_t Tile::width(Span span) const {
  return span.elements ? plan_.rows.vector_width * (span.columns ? plan_.columns.vector_width : 1) / span.sharing : 1;
}

int64_t Tile::elements(Span span) const {
  return vector_elements(span) + (span.columns ? round_up(edge_steps(), width(span)) : 0);
}

int64_t Tile::vector_elements(Span span) const {
  return (span.rows ? plan_.rows.unroll : 1) * (span.columns ? plan_.columns.unroll : 1) * width(span);
}

Index Tile::slot(Span span, const Point& point) const {
  if (point.is_edge && span.columns) return point.column_step + vector_elements(span);
  Index vector = span.rows ? point.row_step : 0;
  if (span.columns) vector = vector * plan_.columns.unroll + point.column_step;
  return vector * width(span) + (width(span) > 1 ? point.element / span.sharing : 0);
}

Index Tile::row_at(const Point& point) const {
  return plan_.rows.vector_width > 1 ? point.row + point.element : point.row;
}

Index Tile::column_at(const Point& point) const {
  return plan_.columns.vector_width > 1 && !point.is_edge ? point.column + point.element + head_ : point.column;
}

Substitution Tile::symbols_at(const Point& point) const {
  return {{Workload::kRow, row_at(point)}, {Workload::kColumn, column_at(point)}};
}

std::pair<Index, Index> Tile::within_tile(const Point& point) const {
  const Index column_vector = column_thread_ + point.column_step * plan_.columns.threads;
  return {row_thread_ + point.row_step * plan_.rows.threads,
          column_vector * plan_.columns.vector_width + point.element + head_};
}

Index Tile::realigned(const Index& offset) const {
  if (!plan_.peeled_for || offset.scale_of(head_.as_symbol()) != 1) return offset;
  const Index rest = offset - head_ - row_start_;
  return rest.mentions(Workload::kRow) ? offset : rest + boundary_;
}

Index Tile::realigned_within(const Index& index) const {
  if (!plan_.peeled_for || row_start_.constant() != 0) return index;
  const Index aligned = index.substitute({{head_.as_symbol(), boundary_ - row_start_}});
  return aligned.mentions(Workload::kRow) ? index : aligned;
}

Substitution Tile::at_any_element() const {
  const auto anywhere = [&](Symbol name, Traced extent, int64_t count) {
    const Index first = Index::symbol(name, {0, round_up(extent, count) + count}, plan_.peeled_for ? 1 : count);
    return std::pair(name, first + Index::counter(kElement, count));
  };
  return {anywhere(Workload::kRow, work_.rows, plan_.rows.vector_width),
          anywhere(Workload::kColumn, work_.columns, plan_.columns.vector_width)};
}

int64_t Tile::sharing_in(const Index& index) const {
  return plan_.peeled_for ? 1 : elements_sharing(index.substitute(at_any_element()), kElement, width(kPerElement));
}

std::vector<bool> Tile::element_variation() const {
  const Substitution symbols = at_any_element();
  std::vector<bool> varies;
  for (ValueId id = 0; const Flow& value : work_.flow.values) {
    const auto inherits = [&](ValueId source) { return varies[source]; };
    const auto moves = [&](const Index& index) { return index.substitute(symbols).mentions(kElement); };
    // Peeled vectors start anywhere.
    const bool is_peeled = plan_.peeled_for && work_.variations[id].by_column;
    varies.push_back(value.kind == FlowKind::Reduce ? plan_.rows.vector_width > 1
                                                    : value.kind == FlowKind::Scan || is_peeled || moves(value.index) ||
                                                          std::ranges::any_of(value.coordinates, moves) ||
                                                          value.when.substitute(symbols).mentions(kElement) ||
                                                          std::ranges::any_of(value.operands, inherits) ||
                                                          std::ranges::any_of(value.gathered, inherits));
    ++id;
  }
  return varies;
}

bool Tile::has_partial_vectors() const {
  return work_.rows % plan_.rows.vector_width != 0 ||
         (!plan_.peeled_for && work_.columns % plan_.columns.vector_width != 0);
}

Condition Tile::is_inside(Span span, Point point) const {
  Condition inside;
  if (span.rows) inside &= Condition::always_tested({row_at(point), Number::dynamic(work_.rows)});
  if (!span.columns) return inside;
  if (plan_.columns.idle) inside &= Condition::below(column_thread_, plan_.columns.threads - plan_.columns.idle);
  if (point.is_edge && !column_origin_.is_constant()) inside &= Condition::always_tested({column_origin_, 1});
  // The vectors of a peeled row are whole or absent.
  if (plan_.peeled_for) point.element = plan_.columns.vector_width - 1;
  return inside & Condition::always_tested({column_at(point), Number::dynamic(work_.columns)});
}

Condition Tile::is_wholly_inside(Span span, Point vector) const {
  vector.element = width(span) - 1;
  return is_inside(span, vector);
}

}  // namespace nvfuser::kir
