#include "lower/matmul_epilogue.h"

#include <algorithm>

#include "target/thresholds.h"

namespace nvfuser::kir {
namespace {

using Kind = MatmulWork::Result::Kind;

constexpr int64_t kBox = MatmulShape::kBox;
constexpr int64_t kVector = MatmulWork::kThreadColumns;
constexpr int64_t kPieceRows = fitted::kColumnPartialRows;
/// One request brings the vectors of this many.
constexpr int64_t kLanesInPrefetch = 4;

Condition below(const Index& index, int64_t limit) { return Condition::always_tested({index, Number::dynamic(limit)}); }

Index clamped(Builder& builder, std::string_view stem, const Index& index, int64_t extent) {
  if (extent == 1) return 0;
  const Value last = size_value(fmt::format("last_{}", stem), extent - 1);
  return builder.let_computed(stem, call("at_most<Index>({0}, {1})", DataType::Null, {index_value(index), last}),
                              {0, extent - 1});
}

}  // namespace

MatmulEpilogue::MatmulEpilogue(Builder& builder, const Graph& graph, const MatmulPlan& plan, MatmulTile tile,
                               Index warp, Index lane)
    : builder_(builder),
      graph_(graph),
      plan_(plan),
      work_(plan.work),
      tile_(std::move(tile)),
      warp_(std::move(warp)),
      lane_(std::move(lane)) {}

void MatmulEpilogue::for_each_piece(const std::function<void()>& body) {
  const int64_t across = plan_.panel_columns() / plan_.piece_columns();
  builder_.strided_loop("piece", warp_, plan_.pieces(), plan_.warps_in_epilogue(), [&](const Index& counter) {
    const Index piece = Index::symbol(counter.as_symbol(), {0, plan_.pieces() - 1});
    piece_row_ = piece / across * kPieceRows;
    const Index column = tile_.first_column + piece % across * plan_.piece_columns();
    builder_.guard(below(tile_.first_row + piece_row_, work_.rows) & below(column, work_.columns), [&] {
      own_vectors_.clear();
      vector_exists_.clear();
      for (int64_t vector = 0; vector < vectors(); ++vector) {
        const Index own = (column + lane_ % plan_.shape.lanes * kVector) / work_.width + vector;
        own_vectors_.push_back(clamped(builder_, "vector", own, work_.columns / work_.width));
        vector_exists_.push_back(below(own, work_.columns / work_.width));
      }
      body();
    });
  });
}

std::vector<MatmulEpilogue::Place> MatmulEpilogue::places_at(const Index& step) {
  const Index in_tile = piece_row_ + step * rows_in_step() + lane_ / plan_.shape.lanes;
  const Index row =
      tile_.batch * Number::dynamic(work_.rows) + clamped(builder_, "row", tile_.first_row + in_tile, work_.rows);
  std::vector<Place> places;
  places.reserve(vectors());
  for (int64_t vector = 0; vector < vectors(); ++vector) {
    places.push_back({in_tile,
                      {{MatmulWork::kRow, row}, {MatmulWork::kVector, own_vectors_[vector]}},
                      below(tile_.first_row + in_tile, work_.rows) & vector_exists_[vector]});
  }
  return places;
}

void MatmulEpilogue::prefetch() {
  if (!plan_.prefetches || plan_.shape.side_bytes == 0) return;
  for_each_piece([&] {
    builder_.loop("step", kPieceRows / rows_in_step(), LoopKind::Unrolled, [&](const Index& step) {
      builder_.guard(Condition::below(lane_ % kLanesInPrefetch, 1),
                     [&] { prefetch_loads(builder_, work_.flow, places_at(step)[0].point, work_.held); });
    });
  });
}

void MatmulEpilogue::load_sums(BufferId staged, const Place& place, const Index& slot) {
  for (size_t i = 0; const MatmulWork::Sums& sums : work_.sums) {
    const BufferId local = sums_[i++];
    builder_.guard(sums.when.substitute(place.point), [&] {
      const Index within = sums.column.substitute(place.point) - tile_.first_column +
                           static_cast<int64_t>(sums.panel) * plan_.panel_columns();
      // The address is hoisted out of the tests that keep this inside the tile, and must not overflow there.
      const Value bounded =
          call(fmt::format("(({{0}}) & {})", ceil_pow2(plan_.columns) - 1), DataType::Null, {index_value(within)});
      const Index named = builder_.let_computed("column", bounded, {0, plan_.columns - 1});
      const Index column = Index::symbol(named.as_symbol(), {0, plan_.columns - work_.width}, work_.width);
      const Index swizzled = bitwise_xor(digit(column, kVector, kVector), place.row_in_tile % kVector, kVector);
      const Index first =
          (column / kBox * plan_.tile_rows() + place.row_in_tile) * kBox + swizzled * kVector + column % kVector;
      builder_.loop("element", work_.width, LoopKind::Vector, [&](const Index& element) {
        builder_.add(Store{local, slot * work_.width + element, builder_.load(staged, first + element)});
      });
    });
  }
}

Emitter MatmulEpilogue::emitter_at(VectorReader& reader, const Place& place, const Index& slot) {
  return {builder_, graph_, work_.flow, place.point,
          [this, &reader, slot](Emitter& self, ValueId id) -> std::optional<Value> {
            if (work_.flow[id].kind != FlowKind::Load) return std::nullopt;
            if (const auto sum = work_.sum_places.find(id); sum != work_.sum_places.end())
              return builder_.load(sums_[sum->second.first], slot * work_.width + sum->second.second);
            const auto total = row_totals_.find(work_.flow[id].node);
            return total != row_totals_.end() ? total->second : reader.loaded(self, id, slot);
          }};
}

/// It selects where a branch would keep the compiler from interleaving the rows.
void MatmulEpilogue::add_term(const Accumulator& total, const Index& slot, const Place& place, Value term) {
  const DataType dtype = term.dtype;
  const Value selected = apply(op_named("where"), dtype, {test(place.exists), std::move(term), total.identity});
  accumulate(builder_, total, slot, builder_.let("term", selected));
}

void MatmulEpilogue::reduce_along_row(const MatmulWork::Result& result, std::span<const Place> places,
                                      std::span<Emitter> emitters) {
  const Node& node = graph_[result.node];
  const Accumulator total = declare_accumulator(builder_, *node.reduction().op, node.dtype, 1);
  for (size_t vector = 0; vector < places.size(); ++vector) {
    const Accumulator own = declare_accumulator(builder_, *node.reduction().op, node.dtype, 1);
    for (const ValueId term : result.values) accumulate(builder_, own, 0, emitters[vector].value(term));
    add_term(total, 0, places[vector], builder_.load(own.buffer, 0));
  }
  const int64_t lanes = result.span / kVector;
  all_reduce(builder_, {.stride = 1, .size = lanes, .block_threads = plan_.threads()}, {&total, 1});
  row_totals_[result.node] = builder_.load(total.buffer, 0);
  if (!result.is_stored) return;
  builder_.guard(places[0].exists & Condition::below(lane_ % lanes, 1), [&] {
    builder_.add(Store{builder_.tensor(result.node, true), result.offsets[0].substitute(places[0].point),
                       row_totals_[result.node]});
  });
}

void MatmulEpilogue::store_elements(const MatmulWork::Result& result, const Place& place, const Index& slot,
                                    Emitter& emitter) {
  const DataType dtype = graph_[result.node].dtype;
  // A vector's store rounds two floats at a time.
  const auto is_rounding = [&](ValueId id) {
    const Flow& value = work_.flow[id];
    return value.kind == FlowKind::Apply && graph_[value.node].kind == NodeKind::Cast &&
           work_.flow[value.operands[0]].dtype == DataType::Float;
  };
  const bool rounds = isNarrowFloat(dtype) && std::ranges::all_of(result.values, is_rounding);
  // A product goes out in the registers that it was read into.
  const bool is_product = graph_[result.node].kind == NodeKind::Matmul;
  const BufferId local = is_product ? sums_[work_.sum_places.at(result.values[0]).first]
                                    : builder_.local("result", rounds ? DataType::Float : dtype, work_.width);
  bool is_contiguous = true;
  for (int64_t element = 0; element < work_.width; ++element) {
    const ValueId id = result.values[element];
    is_contiguous &= result.offsets[element] - result.offsets[0] == element;
    if (!is_product) builder_.add(Store{local, element, emitter.value(rounds ? work_.flow[id].operands[0] : id)});
  }
  const auto store = [&](const Index& offset, const Index& element) {
    const Value value = builder_.load(local, (is_product ? slot * work_.width : Index()) + element);
    builder_.add(Store{builder_.tensor(result.node, true), offset, convert(value, dtype)});
  };
  builder_.guard(place.exists, [&] {
    if (is_contiguous) {
      const Index first = result.offsets[0].substitute(place.point);
      return builder_.loop("element", work_.width, LoopKind::Vector,
                           [&](const Index& element) { store(first + element, element); });
    }
    for (int64_t element = 0; const Index& offset : result.offsets) store(offset.substitute(place.point), element++);
  });
}

void MatmulEpilogue::compute_row(VectorReader& reader, const Index& step, const Index& unrolled) {
  const std::vector<Place> places = places_at(step);
  std::vector<Emitter> emitters;
  emitters.reserve(vectors());
  for (int64_t vector = 0; vector < vectors(); ++vector)
    emitters.push_back(emitter_at(reader, places[vector], unrolled * vectors() + vector));
  for (const MatmulWork::Result& result : work_.results) {
    if (result.kind == Kind::AlongRow) reduce_along_row(result, places, emitters);
    for (int64_t vector = 0; vector < vectors(); ++vector) {
      if (result.kind == Kind::Elements)
        store_elements(result, places[vector], unrolled * vectors() + vector, emitters[vector]);
      for (int64_t element = 0; result.kind == Kind::DownColumn && element < work_.width; ++element) {
        add_term(column_totals_.at(result.node), vector * work_.width + element, places[vector],
                 emitters[vector].value(result.values[element]));
      }
    }
  }
}

void MatmulEpilogue::store_column_totals(const MatmulWork::Result& result) {
  const Accumulator& totals = column_totals_.at(result.node);
  const int64_t lanes = plan_.shape.lanes;
  all_reduce(builder_,
             {.stride = lanes, .size = rows_in_step(), .block_threads = plan_.threads(), .accumulators = kVector},
             {&totals, 1});
  const Index band =
      tile_.batch * Number::dynamic(ceil_div(work_.rows, kPieceRows)) + (tile_.first_row + piece_row_) / kPieceRows;
  for (int64_t vector = 0; vector < vectors(); ++vector) {
    const Substitution point{{MatmulWork::kBand, band}, {MatmulWork::kVector, own_vectors_[vector]}};
    builder_.guard(vector_exists_[vector] & Condition::below(lane_, lanes), [&] {
      for (int64_t slot = vector * work_.width; const Index& offset : result.offsets)
        builder_.add(
            Store{builder_.tensor(result.node, true), offset.substitute(point), builder_.load(totals.buffer, slot++)});
    });
  }
}

void MatmulEpilogue::run(BufferId staged) {
  for_each_piece([&] {
    for (const MatmulWork::Result& result : work_.results) {
      const Node& node = graph_[result.node];
      if (result.kind == Kind::DownColumn)
        column_totals_[result.node] = declare_accumulator(builder_, *node.reduction().op, node.dtype, kVector);
    }
    builder_.loop("chunk", kPieceRows / rows_in_step() / plan_.unroll, LoopKind::Serial, [&](const Index& chunk) {
      VectorReader reader(builder_, work_.flow, plan_.unroll * vectors(), work_.held);
      for (const MatmulWork::Sums& sums : work_.sums) {
        sums_.push_back(
            builder_.local("sums", builder_.buffer(staged).dtype, plan_.unroll * kVector, !sums.when.is_true()));
        builder_.buffer(sums_.back()).is_packed = work_.width > 1;
      }
      builder_.loop("unrolled", plan_.unroll, LoopKind::Unrolled, [&](const Index& unrolled) {
        for (int64_t vector = 0; const Place& place : places_at(chunk * plan_.unroll + unrolled)) {
          reader.load(unrolled * vectors() + vector, place.point);
          load_sums(staged, place, unrolled * vectors() + vector++);
        }
      });
      builder_.loop("unrolled", plan_.unroll, LoopKind::Unrolled,
                    [&](const Index& unrolled) { compute_row(reader, chunk * plan_.unroll + unrolled, unrolled); });
    });
    for (const MatmulWork::Result& result : work_.results) {
      if (result.kind == Kind::DownColumn) store_column_totals(result);
    }
  });
}

}  // namespace nvfuser::kir
