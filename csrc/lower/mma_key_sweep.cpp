// A quad of lanes has the scores of one query, so no two lanes repeat any work on those. Keys and values go from memory
// straight into the registers of `mma.sync`. See `multiply_keys` and `add_weighted_values` in device/attention.cuh.

#include <cmath>

#include "lower/all_reduce.h"
#include "lower/attention_scores.h"
#include "lower/key_sweeps.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

constexpr DataType kFloat = DataType::Float;
constexpr int64_t kQuad = AttentionPlan::kQuad;
constexpr int64_t kQuads = AttentionPlan::kQuads;
constexpr double kHalfGain = 1 << 15;

class MmaSweep {
 public:
  MmaSweep(Builder& builder, const AttentionPlan& plan, AttentionTile& tile, AttentionWorkload::NarrowOperands narrow)
      : builder_(builder),
        plan_(plan),
        work_(plan.work),
        tile_(tile),
        narrow_(narrow),
        dtype_(work_.flow[narrow.key].dtype),
        quad_(builder.let_index("quad", digit(tile.thread(), kQuad, kQuads))),
        lane_(builder.let_index("lane", tile.thread() % kQuad)),
        query_(tile.clamped("own_query", quad_, plan.queries)),
        scores_(builder, plan, tile, query_, 1) {}

  AttentionTotals run() && {
    stage_queries();
    totals_ = {builder_.local("peak", kFloat, 1), builder_.local("sum", kFloat, 1, true),
               builder_.local("values", kFloat, 2 * plan_.own_columns(), true)};
    builder_.fill(totals_.peaks, constant(-HUGE_VAL, kFloat));
    tile_.for_each_tile([&](const Index& first_key) {
      first_key_ = first_key;
      const Value shown = find_shown_keys();
      builder_.guard(tile_.is_set("is_busy", call("{0} != 0", DataType::Null, {shown})), [&] { take_tile(shown); });
    });
    scale_for_half(totals_.values, 1 / kHalfGain);
    return totals_;
  }

 private:
  /// Its elements are zero until they are loaded.
  BufferId fragment(std::string_view stem, int64_t elements) {
    const BufferId buffer = builder_.local(stem, dtype_, elements, true);
    builder_.buffer(buffer).is_packed = true;
    return buffer;
  }

  void run_on_warp(const char* text, std::vector<Value> operands) {
    builder_.add(Evaluate{call(text, DataType::Null, std::move(operands))});
  }

  /// Weights are at most 1, so without a gain the small ones would underflow in Half.
  void scale_for_half(BufferId buffer, double factor) {
    if (dtype_ != DataType::Half) return;
    builder_.loop("slot", builder_.buffer(buffer).elements, LoopKind::Unrolled, [&](const Index& slot) {
      builder_.add(Store{buffer, slot, applied("mul", {builder_.load(buffer, slot), constant(factor, kFloat)})});
    });
  }

  /// The body gets the step and the place in the tile of each key whose score and value the lane has.
  void for_each_own_key(const std::function<void(const Index&, const Index&)>& body) {
    builder_.loop("eight", plan_.keys_in_flight / 2, LoopKind::Unrolled, [&](const Index& eight) {
      builder_.loop("half", 2, LoopKind::Unrolled,
                    [&](const Index& half) { body(eight * 2 + half, eight * kQuads + lane_ * 2 + half); });
    });
  }

  // Each step's vectors of all the queries lie together, so that a warp reads them without bank conflicts.
  void stage_queries() {
    const int64_t stride = plan_.depth.stride();
    queries_ = tile_.stage_queries(narrow_.query, [&](const Index& place) {
      return std::pair(digit(place, stride, plan_.queries), place / (plan_.queries * stride) * stride + place % stride);
    });
  }

  /// It is read again for each tile, since a wide head leaves no registers to keep it in.
  BufferId load_query() {
    const Tiling& tiling = plan_.depth;
    const BufferId query = fragment("query", tiling.unroll * tiling.vector_width);
    tile_.for_each_vector(work_.depth, tiling, lane_, [&](const Index& step, const Index&) {
      const Index first = (step * plan_.queries + query_) * tiling.stride() + lane_ * tiling.vector_width;
      builder_.loop("element", tiling.vector_width, LoopKind::Vector, [&](const Index& element) {
        builder_.add(Store{query, element_slot(tiling, 0, step, element), builder_.load(queries_, first + element)});
      });
    });
    return query;
  }

  /// Returns a bit for each key of the tile, which is set if any query may see it.
  Value find_shown_keys() {
    shown_ = builder_.local("shown", DataType::Bool, plan_.keys_in_flight);
    const BufferId bits = builder_.local("bits", DataType::Int32, 1, true);
    for_each_own_key([&](const Index& step, const Index& place) {
      builder_.add(Store{shown_, step, scores_.is_shown(first_key_ + place, 0)});
      builder_.add(Store{bits, 0,
                         call("{0} | unsigned({1}) << ({2})", DataType::Int32,
                              {builder_.load(bits, 0), builder_.load(shown_, step), index_value(place)})});
    });
    return builder_.let("shown_keys", call("warp_or({0})", DataType::Int32, {builder_.load(bits, 0)}));
  }

  /// Without `shown`, it loads every key of the tile.
  void load(BufferId keys, BufferId values, const Value* shown) {
    const auto if_shown = [&](const Index& place, const std::function<void(const Substitution&)>& body) {
      const Substitution key = tile_.at_existing_key(first_key_ + place);
      if (!shown) return body(key);
      const Value bit = call("{0} >> ({1}) & 1", DataType::Null, {*shown, index_value(place)});
      builder_.guard(tile_.is_set("is_wanted", bit), [&] { body(key); });
    };
    builder_.loop("eight", plan_.keys_in_flight / 2, LoopKind::Unrolled, [&](const Index& eight) {
      if_shown(eight * kQuads + quad_, [&](const Substitution& key) {
        tile_.load_vectors(work_.key_stream, plan_.depth, lane_, narrow_.key, key, keys, eight);
      });
    });
    for_each_own_key([&](const Index& step, const Index& place) {
      if_shown(place, [&](const Substitution& key) {
        tile_.load_vectors(work_.value_stream, plan_.columns, quad_, narrow_.value, key, values, step);
      });
    });
  }

  void take_tile(const Value& shown) {
    const BufferId keys = fragment("keys", plan_.keys_per_warp() * plan_.depth.tile() / kWarp);
    const BufferId values = fragment("loaded", plan_.keys_in_flight * plan_.own_columns());
    const std::string has_every_bit = fmt::format("unsigned({{0}}) == {:#x}", ~0U >> (kWarp - plan_.keys_per_warp()));
    tile_.load_tile(call(has_every_bit, DataType::Null, {shown}),
                    [&](bool is_whole) { load(keys, values, is_whole ? nullptr : &shown); });
    const BufferId query = load_query();
    const BufferId scores = builder_.local("scores", kFloat, plan_.keys_in_flight);
    run_on_warp("multiply_keys({0}, {1}, {2})",
                {builder_.whole(scores, true), builder_.whole(query, false), builder_.whole(keys, false)});
    const Value scale = turn_into_weights(scores);
    scale_for_half(scores, kHalfGain);
    run_on_warp(
        "add_weighted_values({0}, {1}, {2}, {3})",
        {builder_.whole(totals_.values, true), scale, builder_.whole(scores, false), builder_.whole(values, false)});
  }

  /// The buffer starts with dot products. Returns what moves the query's totals to its new peak.
  Value turn_into_weights(BufferId scores) {
    const Value peak = builder_.load(totals_.peaks, 0);
    const Value sum = builder_.load(totals_.sums, 0);
    const Value old_peak = builder_.let("old_peak", peak);
    for_each_own_key([&](const Index& step, const Index& place) {
      const Value dot = builder_.load(scores, step);
      const Value score = scores_.emitter_at(first_key_ + place, 0, dot).value(work_.score);
      builder_.add(
          Store{scores, step, applied("where", {builder_.load(shown_, step), score, constant(-HUGE_VAL, kFloat)})});
      builder_.add(Store{totals_.peaks, 0, applied("maximum", {peak, builder_.load(scores, step)})});
    });
    const Accumulator peaks{totals_.peaks, "maximum({0}, {1})", constant(-HUGE_VAL, kFloat)};
    all_reduce(builder_, {.size = kQuad, .block_threads = plan_.threads}, {&peaks, 1});
    const Value centre = builder_.let("centre", call("finite_peak({0})", kFloat, {peak}));
    Value scale = builder_.let("scale", scores_.exponential(old_peak, centre));
    builder_.add(Store{totals_.sums, 0, applied("mul", {sum, scale})});
    for_each_own_key([&](const Index& step, const Index&) {
      builder_.add(Store{scores, step, scores_.exponential(builder_.load(scores, step), centre)});
      builder_.add(Store{totals_.sums, 0, applied("add", {sum, builder_.load(scores, step)})});
    });
    return scale;
  }

  Builder& builder_;
  const AttentionPlan& plan_;
  const AttentionWorkload& work_;
  AttentionTile& tile_;
  AttentionWorkload::NarrowOperands narrow_;
  DataType dtype_;
  Index quad_;
  /// Its place in the quad.
  Index lane_;
  /// Quads beyond the block's queries repeat the last one.
  Index query_;
  Scores scores_;
  AttentionTotals totals_{};
  BufferId queries_ = -1;

  // These are for the current tile.
  Index first_key_;
  /// For each of the lane's keys, whether its query may see it.
  BufferId shown_ = -1;
};

}  // namespace

AttentionTotals sweep_keys_on_tensor_cores(Builder& builder, const AttentionPlan& plan, AttentionTile& tile) {
  NVF_ENSURE(plan.work.narrow);
  return MmaSweep(builder, plan, tile, *plan.work.narrow).run();
}

}  // namespace nvfuser::kir
