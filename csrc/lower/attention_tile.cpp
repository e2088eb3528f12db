#include "lower/attention_tile.h"

namespace nvfuser::kir {
namespace {

/// A block computes its queries in this many unrolled steps at most.
constexpr int64_t kMostQuerySteps = 4;

}  // namespace

AttentionTile::AttentionTile(Builder& builder, const Graph& graph, const AttentionPlan& plan)
    : builder_(builder), graph_(graph), plan_(plan) {
  thread_ = builder.let_builtin("thread", "threadIdx.x", plan.threads);
  if (plan.blocks > 1) part_ = builder.let_builtin("part", "blockIdx.y", plan.blocks);
  const Index block = builder.let_builtin("block", "blockIdx.x", launch().grid[0]);
  const Number tiles = Number::dynamic(plan.query_tiles());
  head_ = builder.let_index("head", block / tiles);
  first_query_ = builder.let_index("first_query", block % tiles * plan.queries);
}

Index AttentionTile::first_tile() const {
  return (thread_ / kWarp * Number::dynamic(plan_.blocks) + part_) * plan_.keys_per_warp();
}

void AttentionTile::for_each_tile(const Body& body) {
  const Number stride = Number::dynamic(plan_.blocks * plan_.warps() * plan_.keys_per_warp());
  builder_.strided_loop("first_key", first_tile(), Number::dynamic(plan_.work.keys), stride, body);
}

void AttentionTile::for_each_vector(int64_t width, const Tiling& tiling, const Index& lane,
                                    const std::function<void(const Index&, const Index&)>& body) {
  builder_.loop("step", tiling.unroll, LoopKind::Unrolled, [&](const Index& step) {
    const Index start = lane * tiling.vector_width + step * tiling.stride();
    builder_.guard(Condition::below(start, Number::dynamic(width)), [&] { body(step, start); });
  });
}

Index AttentionTile::clamped(std::string_view stem, const Index& index, int64_t extent) {
  if (index.range().max < extent) return index;
  const std::string name = builder_.fresh_name(stem);
  builder_.add(Let{name, call("{0} < {1} ? {0} : {1} - 1", DataType::Null,
                              {index_value(index), index_value(Number::dynamic(extent))})});
  return Index::symbol(name, {0, extent - 1});
}

Substitution AttentionTile::at_query(const Index& slot) {
  return {{AttentionWorkload::kQuery, clamped("query", first_query_ + slot, plan_.work.queries)}};
}

Substitution AttentionTile::at_existing_key(const Index& key) {
  const std::string name = builder_.fresh_name("key");
  builder_.add(Let{name, index_value(key)});
  return {{Attention::kKey, Index::symbol(name, {0, plan_.work.keys - 1})}};
}

Value AttentionTile::exists(const Index& key) const {
  return test(Condition::always_tested({key, Number::dynamic(plan_.work.keys)}));
}

Condition AttentionTile::is_set(std::string_view stem, Value flag) {
  const std::string name = builder_.fresh_name(stem);
  builder_.add(Let{name, std::move(flag)});
  return Condition::at_least(Index::symbol(name, {0, 1}), 1);
}

void AttentionTile::load_tile(const Value& is_whole, const std::function<void(bool)>& load) {
  builder_.branch(is_set("is_whole", is_whole), [&] { load(true); }, [&] { load(false); });
}

Emitter AttentionTile::emitter_at(Substitution point, Emitter::Lookup held) {
  point.emplace_back(AttentionWorkload::kHead, head_);
  const Dataflow& flow = plan_.work.flow;
  auto lookup = [this, &flow, held = std::move(held)](Emitter& emitter, ValueId id) -> std::optional<Value> {
    if (std::optional<Value> value = held ? held(emitter, id) : std::nullopt) return value;
    if (flow[id].kind != FlowKind::Load) return std::nullopt;
    if (flow[id].when.is_true())
      return builder_.let("element", builder_.load(builder_.tensor(flow[id].node, false), emitter.index_of(id)));
    const BufferId element = builder_.local("element", flow[id].dtype, 1, true);
    copy_in(emitter, id, element, 0);
    return builder_.load(element, 0);
  };
  return {builder_, graph_, flow, std::move(point), std::move(lookup)};
}

void AttentionTile::copy_in(Emitter& emitter, ValueId load, BufferId buffer, const Index& slot) {
  const Value element = builder_.load(builder_.tensor(plan_.work.flow[load].node, false), emitter.index_of(load));
  builder_.guard(emitter.condition_of(load), [&] { builder_.add(Store{buffer, slot, element}); });
}

void AttentionTile::load_vectors(const Stream& stream, const Tiling& tiling, const Index& lane, ValueId load,
                                 const Substitution& key, BufferId buffer, const Index& earlier) {
  for_each_vector(stream.width, tiling, lane, [&](const Index& step, const Index& start) {
    builder_.loop("element", tiling.vector_width, LoopKind::Vector, [&](const Index& element) {
      Emitter emitter = emitter_at(joined(key, {{stream.along, start + element}}));
      copy_in(emitter, load, buffer, element_slot(tiling, earlier, step, element));
    });
  });
}

BufferId AttentionTile::stage_queries(ValueId query,
                                      const std::function<std::pair<Index, Index>(const Index&)>& layout) {
  const int64_t elements = plan_.queries * plan_.depth.tile();
  const BufferId staged = builder_.scratch("queries", plan_.work.flow[query].dtype, elements, Space::Block);
  const int64_t steps = ceil_div(elements, plan_.threads);
  builder_.loop("step", steps, steps > kMostQuerySteps ? LoopKind::Serial : LoopKind::Unrolled, [&](const Index& step) {
    const Index place = builder_.let_index("place", thread_ + step * plan_.threads);
    const std::pair<Index, Index> element = layout(place);
    const Index depth = builder_.let_index("depth", element.second);
    builder_.guard(Condition::below(place, elements) & Condition::below(depth, Number::dynamic(plan_.work.depth)), [&] {
      Emitter emitter = emitter_at(joined(at_query(element.first), {{Attention::kDepth, depth}}));
      builder_.add(Store{staged, place, emitter.value(query)});
    });
  });
  return staged;
}

void AttentionTile::prefetch() {
  for (const auto& [stream, tiling] :
       {std::pair(&plan_.work.key_stream, &plan_.depth), std::pair(&plan_.work.value_stream, &plan_.columns)}) {
    for (const ValueId id : stream->wide_loads) {
      const Flow& load = plan_.work.flow[id];
      if (plan_.work.by_key[id] && load.gathered.empty() && load.when.is_true())
        prefetch(*stream, tiling->vector_width, id);
    }
  }
}

void AttentionTile::prefetch(const Stream& stream, int64_t vector_width, ValueId load) {
  const Tiling tiling{vector_width, plan_.lanes, ceil_div(stream.width, vector_width * plan_.lanes)};
  const Index first = first_tile() + digit(thread_, plan_.lanes, plan_.slots());
  builder_.loop("key_step", plan_.keys_in_flight, LoopKind::Unrolled, [&](const Index& key_step) {
    const Index key = first + key_step * plan_.slots();
    builder_.guard(Condition::always_tested({key, Number::dynamic(plan_.work.keys)}), [&] {
      const Substitution at = at_existing_key(key);
      for_each_vector(stream.width, tiling, thread_ % plan_.lanes, [&](const Index&, const Index& start) {
        const BufferId tensor = builder_.tensor(plan_.work.flow[load].node, false);
        const Index offset = emitter_at(joined(at, {{stream.along, start}})).index_of(load);
        builder_.add(Prefetch{tensor, offset});
      });
    });
  });
}

Index AttentionTile::result_offset(Substitution point) const {
  point.emplace_back(AttentionWorkload::kHead, head_);
  return plan_.work.flow.writes[0].offset.substitute(point);
}

LaunchShape AttentionTile::launch() const {
  return {.grid = {plan_.work.heads * plan_.query_tiles(), plan_.blocks, 1},
          .threads = plan_.threads,
          .cluster = plan_.split == Split::Cluster ? plan_.blocks : 1,
          .launches = plan_.split == Split::Grid ? 2 : 1,
          .ends_unsplit = plan_.split == Split::Grid,
          .uses_dependent_launch = plan_.uses_dependent_launch,
          .blocks_per_sm = plan_.blocks_per_sm};
}

}  // namespace nvfuser::kir
