// The lanes of a key add up their parts of its dot products by shuffles, and then each has all its scores. Keys and
// values may be any pointwise function of what is loaded for them.

#include <algorithm>
#include <cmath>

#include "lower/all_reduce.h"
#include "lower/attention_scores.h"
#include "lower/key_sweeps.h"

namespace nvfuser::kir {
namespace {

using Stream = AttentionWorkload::Stream;
using Body = AttentionTile::Body;

constexpr DataType kFloat = DataType::Float;
/// One access to shared memory takes this many floats.
constexpr int64_t kFloatsInVector = Node::kVectorBytes / 4;

bool is_wide(const Stream& stream, ValueId load) { return std::ranges::count(stream.wide_loads, load) != 0; }

class ScalarSweep {
 public:
  ScalarSweep(Builder& builder, const AttentionPlan& plan, AttentionTile& tile)
      : builder_(builder),
        plan_(plan),
        work_(plan.work),
        tile_(tile),
        piece_(std::min(plan.depth.vector_width, kFloatsInVector)),
        lane_(builder.let_index("lane", tile.thread() % plan.lanes)),
        slot_(builder.let_index("key_slot", digit(tile.thread(), plan.lanes, plan.slots()))),
        scores_(builder, plan, tile, 0, plan.queries) {}

  AttentionTotals run() && {
    stage_queries();
    totals_ = {builder_.local("peaks", kFloat, plan_.queries), builder_.local("sums", kFloat, plan_.queries, true),
               builder_.local("values", kFloat, plan_.queries * plan_.own_columns(), true)};
    builder_.fill(totals_.peaks, constant(-HUGE_VAL, kFloat));
    tile_.for_each_tile([&](const Index& first_key) {
      first_key_ = first_key;
      const Value kinds = find_shown_keys();
      builder_.guard(tile_.is_set("is_busy", call("{0} & 1", DataType::Null, {kinds})), [&] {
        load_tile(call("{0} == 1", DataType::Null, {kinds}));
        take_dots();
        add_values(take_weights());
      });
    });
    return totals_;
  }

 private:
  void for_each_key(const Body& body) { builder_.loop("key_step", plan_.keys_in_flight, LoopKind::Unrolled, body); }
  void for_each_query(const Body& body) { builder_.loop("query_slot", plan_.queries, LoopKind::Unrolled, body); }
  Index key_at(const Index& key_step) const { return first_key_ + slot_ + key_step * plan_.slots(); }
  Index score_slot(const Index& key_step, const Index& query) const { return key_step * plan_.queries + query; }

  Value if_shown(const Index& key_step, Value value, double otherwise) const {
    return applied("where", {builder_.load(shown_, key_step), std::move(value), constant(otherwise, kFloat)});
  }

  void update(BufferId buffer, const Index& slot, std::string_view op, std::vector<Value> operands) {
    operands.push_back(builder_.load(buffer, slot));
    builder_.add(Store{buffer, slot, applied(op, std::move(operands))});
  }

  // The lanes' pieces of a vector lie together, so that they are read without bank conflicts.
  void stage_queries() {
    const Tiling& tiling = plan_.depth;
    queries_ = tile_.stage_queries(work_.query, [&](const Index& place) {
      const Index vector =
          digit(place, tiling.stride(), tiling.unroll) * plan_.lanes + digit(place, piece_, plan_.lanes);
      const Index element = digit(place, piece_ * plan_.lanes, tiling.vector_width / piece_) * piece_ + place % piece_;
      return std::pair(place / tiling.tile(), vector * tiling.vector_width + element);
    });
  }

  /// Returns a word whose bit 0 says that some key of the tile is shown, and bit 1 that some key is not. It is the same
  /// in the whole warp, so shuffles may stand under a test of it.
  Value find_shown_keys() {
    shown_ = builder_.local("shown", DataType::Bool, plan_.keys_in_flight, true);
    const BufferId kinds = builder_.local("kinds", DataType::Int32, 1, true);
    const auto add_to = [&](BufferId buffer, const Index& slot, const char* text, const Value& flag) {
      builder_.add(Store{buffer, slot, call(text, builder_.buffer(buffer).dtype, {builder_.load(buffer, slot), flag})});
    };
    for_each_key([&](const Index& key_step) {
      for_each_query([&](const Index& query) {
        add_to(shown_, key_step, "{0} | ({1})", scores_.is_shown(key_at(key_step), query));
      });
      add_to(kinds, 0, "{0} | ({1} ? 1 : 2)", builder_.load(shown_, key_step));
    });
    return builder_.let("kinds_in_warp", call("warp_or({0})", DataType::Int32, {builder_.load(kinds, 0)}));
  }

  // The values are asked for with the keys, so a tile makes one trip to memory.
  void load_tile(const Value& is_whole) {
    const std::array streams{std::pair(&work_.key_stream, &plan_.depth),
                             std::pair(&work_.value_stream, &plan_.columns)};
    for (const auto& [stream, tiling] : streams) {
      for (const ValueId id : stream->loads) {
        const int64_t per_key = is_wide(*stream, id) ? tiling->tile() / plan_.lanes : 1;
        loaded_[{stream, id}] = builder_.local("loaded", work_.flow[id].dtype, plan_.keys_in_flight * per_key, true);
      }
    }
    tile_.load_tile(is_whole, [&](bool takes_all) {
      for_each_key([&](const Index& key_step) {
        const Substitution key = tile_.at_existing_key(key_at(key_step));
        builder_.guard(takes_all ? Condition() : tile_.is_set("is_wanted", builder_.load(shown_, key_step)), [&] {
          for (const auto& [stream, tiling] : streams) load_key(*stream, *tiling, key_step, key);
        });
      });
    });
  }

  void load_key(const Stream& stream, const Tiling& tiling, const Index& key_step, const Substitution& key) {
    for (const ValueId id : stream.loads) {
      const BufferId buffer = loaded_.at({&stream, id});
      if (is_wide(stream, id)) {
        tile_.load_vectors(stream, tiling, lane_, id, key, buffer, key_step);
      } else {
        Emitter emitter = tile_.emitter_at(key);
        tile_.copy_in(emitter, id, buffer, key_step);
      }
    }
  }

  /// It is for the element at `position` along the stream's width, whose wide loads are in `slot`.
  Emitter stream_emitter(const Stream& stream, const Index& key_step, const Index& position, const Index& slot) {
    const auto held = [this, &stream, key_step, slot](Emitter&, ValueId id) -> std::optional<Value> {
      const auto found = loaded_.find({&stream, id});
      if (found == loaded_.end()) return std::nullopt;
      return builder_.load(found->second, is_wide(stream, id) ? slot : key_step);
    };
    return tile_.emitter_at(joined(tile_.at_key(key_at(key_step)), {{stream.along, position}}), held);
  }

  /// A vector is multiplied a piece at a time, so that few converted elements are alive together.
  void multiply_piece(const Index& step, const Index& start, const Index& first) {
    const Tiling& tiling = plan_.depth;
    const BufferId queries = builder_.local("query", kFloat, plan_.queries * piece_);
    for_each_query([&](const Index& query) {
      const Index place = query * tiling.tile() + step * tiling.stride() + first * plan_.lanes + lane_ * piece_;
      builder_.loop("element", piece_, LoopKind::Vector, [&](const Index& element) {
        builder_.add(Store{queries, query * piece_ + element, builder_.load(queries_, place + element)});
      });
    });
    for_each_key([&](const Index& key_step) {
      builder_.loop("element", piece_, LoopKind::Unrolled, [&](const Index& element) {
        const Index slot = element_slot(tiling, key_step, step, first + element);
        const Value key = stream_emitter(work_.key_stream, key_step, start + first + element, slot).value(work_.key);
        for_each_query([&](const Index& query) {
          update(dots_, score_slot(key_step, query), "fma", {builder_.load(queries, query * piece_ + element), key});
        });
      });
    });
  }

  void take_dots() {
    const int64_t count = plan_.keys_in_flight * plan_.queries;
    dots_ = builder_.local("dots", kFloat, count, true);
    tile_.for_each_vector(work_.depth, plan_.depth, lane_, [&](const Index& step, const Index& start) {
      builder_.loop("piece", plan_.depth.vector_width / piece_, LoopKind::Unrolled,
                    [&](const Index& piece) { multiply_piece(step, start, piece * piece_); });
    });
    const Accumulator sums{dots_, "{0} + {1}", constant(0.0, kFloat)};
    all_reduce(builder_, {.size = plan_.lanes, .block_threads = plan_.threads, .accumulators = count}, {&sums, 1});
  }

  Emitter score_emitter(const Index& key_step, const Index& query) {
    return scores_.emitter_at(key_at(key_step), query, builder_.load(dots_, score_slot(key_step, query)));
  }

  /// It also moves the totals to the new peaks.
  BufferId take_weights() {
    const BufferId weights = builder_.local("weights", kFloat, plan_.keys_in_flight * plan_.queries);
    for_each_query([&](const Index& query) {
      const BufferId scores = builder_.local("scores", kFloat, plan_.keys_in_flight);
      const Value peak = builder_.load(totals_.peaks, query);
      const Value old_peak = builder_.let("old_peak", peak);
      for_each_key([&](const Index& key_step) {
        const Value score = score_emitter(key_step, query).value(work_.score);
        builder_.add(Store{scores, key_step, if_shown(key_step, score, -HUGE_VAL)});
        update(totals_.peaks, query, "maximum", {builder_.load(scores, key_step)});
      });
      const Value centre = builder_.let("centre", call("finite_peak({0})", kFloat, {peak}));
      const Value scale = builder_.let("scale", scores_.exponential(old_peak, centre));
      update(totals_.sums, query, "mul", {scale});
      builder_.loop("element", plan_.own_columns(), LoopKind::Unrolled, [&](const Index& element) {
        update(totals_.values, query * plan_.own_columns() + element, "mul", {scale});
      });
      for_each_key([&](const Index& key_step) {
        Value weight = builder_.let("power", scores_.exponential(builder_.load(scores, key_step), centre));
        update(totals_.sums, query, "add", {weight});
        if (!work_.weight_factors.empty()) {
          Emitter emitter = score_emitter(key_step, query);
          weight = if_shown(key_step, with_factors(builder_, emitter, weight, work_.weight_factors), 0);
        }
        builder_.add(Store{weights, score_slot(key_step, query), weight});
      });
    });
    return weights;
  }

  void add_values(BufferId weights) {
    const Stream& stream = work_.value_stream;
    const Tiling& tiling = plan_.columns;
    for_each_key([&](const Index& key_step) {
      tile_.for_each_vector(stream.width, tiling, lane_, [&](const Index& step, const Index& start) {
        builder_.loop("element", tiling.vector_width, LoopKind::Unrolled, [&](const Index& element) {
          Emitter emitter =
              stream_emitter(stream, key_step, start + element, element_slot(tiling, key_step, step, element));
          Value value = with_factors(builder_, emitter, std::nullopt, work_.value_factors);
          // What is made of the zeros that stand for a skipped value may be NaN, which its weight of 0 would not hide.
          if (!stream.keeps_zeros) value = builder_.let("value", if_shown(key_step, value, 0));
          for_each_query([&](const Index& query) {
            update(totals_.values, element_slot(tiling, query, step, element), "fma",
                   {builder_.load(weights, score_slot(key_step, query)), value});
          });
        });
      });
    });
  }

  Builder& builder_;
  const AttentionPlan& plan_;
  const AttentionWorkload& work_;
  AttentionTile& tile_;
  /// One access takes this many elements of a query.
  int64_t piece_;
  Index lane_;
  /// Which of the keys that the warp has side by side is the thread's.
  Index slot_;
  Scores scores_;
  AttentionTotals totals_{};
  BufferId queries_ = -1;

  // These are for the current tile.
  Index first_key_;
  /// For each of the thread's keys, whether some query may see it.
  BufferId shown_ = -1;
  std::map<std::pair<const Stream*, ValueId>, BufferId> loaded_;
  BufferId dots_ = -1;
};

}  // namespace

AttentionTotals sweep_keys_by_lanes(Builder& builder, const AttentionPlan& plan, AttentionTile& tile) {
  return ScalarSweep(builder, plan, tile).run();
}

}  // namespace nvfuser::kir
