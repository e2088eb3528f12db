#include "kernel/all_reduce.h"

#include "ir/require.h"
#include "plan/target.h"

namespace nvfuser::kir {
namespace {

/// The combiner as a lambda.
Value combining(const Accumulator& accumulator) {
  const std::string body = fmt::format(fmt::runtime(accumulator.combiner), "a", "b");
  return call(fmt::format("[](auto a, auto b) {{{{ return {}; }}}}", body), DataType::Null, {});
}

std::string geometry(const Team& team) {
  return fmt::format("Team<{}, {}, {}>", team.stride, team.size, team.block_threads);
}

int64_t warps_in(const Team& team) { return ceil_div(team.stride * team.size, std::max(team.stride, kWarp)); }

void run(Builder& builder, std::string_view function, const std::string& template_arguments,
         std::vector<Value> operands) {
  std::string text = fmt::format("{}<{}>(", function, template_arguments);
  for (size_t i = 0; i < operands.size(); ++i) text += fmt::format("{}{{{}}}", i ? ", " : "", i);
  builder.add(Evaluate{call(text + ")", DataType::Null, std::move(operands))});
}

/// Gives a new buffer the element type of an accumulator.
BufferId typed_like(Builder& builder, BufferId id, const Accumulator& accumulator) {
  builder.buffer(id).record = builder.buffer(accumulator.buffer).record;
  builder.buffer(id).fields = builder.buffer(accumulator.buffer).fields;
  return id;
}

/// All publish before any collects, so that they share one barrier.
void exchange(Builder& builder, const Team& team, std::span<const Accumulator> accumulators, Space reach,
              int64_t copies) {
  const std::string level = reach == Space::Block ? "block" : "grid";
  const Index turn = team.round % 2;
  std::vector<Value> meeting_places;
  for (const Accumulator& accumulator : accumulators) {
    const Buffer own = builder.buffer(accumulator.buffer);
    const int64_t elements = copies * own.elements * team.block_threads / team.size;
    const BufferId place = typed_like(
        builder, builder.scratch("partials", own.dtype, elements * (turn.range().max + 1), reach), accumulator);
    builder.buffer(place).is_alternating = !turn.is_constant();
    meeting_places.push_back(builder.whole(place, false, turn * elements));
    run(builder, level + "_publish", geometry(team),
        {builder.whole(accumulator.buffer, false), builder.whole(place, true, turn * elements)});
  }
  if (reach == Space::Grid && team.is_finished) {
    builder.add(Barrier{reach});
    builder.guard(*team.is_finished, [&] { builder.add(Evaluate{call("return", DataType::Null, {})}); });
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    if (reach == Space::Grid) builder.fill(accumulator.buffer, accumulator.identity);
    run(builder, level + "_collect", geometry(team),
        {builder.whole(accumulator.buffer, true), meeting_places[i++], combining(accumulator)});
  }
}

/// A cluster's barrier would first wait for all of a block's stores to reach memory, so totals go by mailbox.
void exchange_in_cluster(Builder& builder, const Team& team, std::span<const Accumulator> accumulators) {
  constexpr int64_t kHeaderWords = 4;
  const std::string arguments = fmt::format("{}, {}", geometry(team), team.parts);
  std::vector<BufferId> mailboxes;
  for (const Accumulator& accumulator : accumulators) {
    const Buffer own = builder.buffer(accumulator.buffer);
    const int64_t words =
        ceil_div(own.fields * dataTypeSize(own.dtype), 4) * own.elements * team.parts * team.block_threads / team.size;
    mailboxes.push_back(builder.scratch("mailbox", DataType::Int32,
                                        kHeaderWords + (team.round.is_constant() ? 1 : 2) * words, Space::Cluster));
    run(builder, "cluster_publish", arguments,
        {builder.whole(accumulator.buffer, false), builder.whole(mailboxes.back(), true), index_value(team.round)});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    run(builder, "cluster_collect", arguments,
        {builder.whole(accumulator.buffer, true), builder.whole(mailboxes[i++], false), index_value(team.round),
         combining(accumulator)});
  }
}

void reduce_in_block(Builder& builder, const Team& team, std::span<const Accumulator> accumulators) {
  if (team.size == 1) return;
  if (team.stride < kWarp) {
    for (const Accumulator& accumulator : accumulators) {
      run(builder, "warp_reduce", geometry(team), {builder.whole(accumulator.buffer, true), combining(accumulator)});
    }
  }
  if (warps_in(team) > 1) exchange(builder, team, accumulators, Space::Block, warps_in(team));
}

/// See device/regroup.cuh.
void reduce_regrouped(Builder& builder, const Team& team, std::span<const Accumulator> accumulators, int64_t count) {
  const int64_t teams = count * team.block_threads / team.size;
  const int64_t pitch = team.size / std::min(count, team.size / warps_in(team)) + 1;
  const std::string with_count = fmt::format("{}, {}", geometry(team), count);
  const auto shared = [&](const char* stem, const Accumulator& accumulator, int64_t elements) {
    return typed_like(builder, builder.scratch(stem, builder.buffer(accumulator.buffer).dtype, elements, Space::Block),
                      accumulator);
  };
  std::vector<BufferId> places;
  for (const Accumulator& accumulator : accumulators) {
    places.push_back(shared("partials", accumulator, teams * pitch));
    run(builder, "regroup_publish", geometry(team),
        {builder.whole(accumulator.buffer, true), builder.whole(places.back(), true), combining(accumulator)});
  }
  std::vector<Accumulator> singles(accumulators.begin(), accumulators.end());
  for (size_t i = 0; Accumulator& single : singles) {
    single.buffer = typed_like(builder, builder.local("single", builder.buffer(single.buffer).dtype, 1), single);
    run(builder, "regroup_collect", with_count,
        {builder.whole(single.buffer, true), builder.whole(places[i++], false), combining(single)});
  }
  Team smaller = team;
  smaller.stride = 1;
  smaller.size /= count;
  all_reduce(builder, smaller, singles);
  for (size_t i = 0; const Accumulator& single : singles) {
    places[i] = shared("results", single, teams);
    run(builder, "ungroup_publish", with_count,
        {builder.whole(single.buffer, false), builder.whole(places[i++], true)});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    run(builder, "ungroup_collect", geometry(team),
        {builder.whole(accumulator.buffer, true), builder.whole(places[i++], false)});
  }
}

}  // namespace

Accumulator declare_accumulator(Builder& builder, const ElementwiseOp& combiner, DataType dtype, int64_t elements) {
  Accumulator total{builder.local("total", dtype, elements), combiner.cuda_for(kindOf(dtype)),
                    constant(identity_of(combiner, dtype), dtype)};
  builder.fill(total.buffer, total.identity);
  return total;
}

Accumulator declare_record(Builder& builder, const char* record, int64_t fields, DataType dtype, int64_t elements) {
  const std::string type = fmt::format("{}<{}>", record, typeInfo(dtype).cuda_name);
  Accumulator state{builder.local("state", dtype, elements), "{0}.merged({1})", call(type + "::empty()", dtype, {})};
  builder.buffer(state.buffer).record = type;
  builder.buffer(state.buffer).fields = fields;
  builder.fill(state.buffer, state.identity);
  return state;
}

void accumulate(Builder& builder, const Accumulator& accumulator, const Index& slot, Value value) {
  const DataType dtype = value.dtype;
  builder.add(Store{accumulator.buffer, slot,
                    call(accumulator.combiner, dtype, {builder.load(accumulator.buffer, slot), std::move(value)})});
}

void all_reduce(Builder& builder, const Team& team, std::span<const Accumulator> accumulators) {
  if (accumulators.empty()) return;
  // Regrouping costs another barrier, which many totals in many warps repay.
  constexpr int64_t kManyPartials = 32;
  const int64_t count = builder.buffer(accumulators[0].buffer).elements;
  if (count > 2 && count <= team.size && count == floor_pow2(count) &&
      (team.reach != Space::Block || count * warps_in(team) >= kManyPartials))
    return reduce_regrouped(builder, team, accumulators, count);
  reduce_in_block(builder, team, accumulators);
  if (team.reach == Space::Cluster) exchange_in_cluster(builder, team, accumulators);
  if (team.reach == Space::Grid) {
    // Members share out the blocks' partials, which leaves one more block reduction to do.
    exchange(builder, team, accumulators, Space::Grid, team.blocks);
    reduce_in_block(builder, team, accumulators);
  }
}

void scan_tile(Builder& builder, const Team& team, BufferId values, int64_t lanes, const Accumulator& carried) {
  const Buffer own = builder.buffer(values);
  const int64_t elements = own.elements / lanes * warps_in(team) * team.block_threads / team.size;
  const BufferId place = builder.scratch("partials", own.dtype, elements, Space::Block);
  const std::string arguments =
      fmt::format("{}, {}, {}", geometry(team), builder.buffer(carried.buffer).elements, lanes);
  const Value combiner = combining(carried);
  run(builder, "scan_publish", arguments, {builder.whole(values, true), builder.whole(place, true), combiner});
  run(builder, "scan_collect", arguments,
      {builder.whole(values, true), builder.whole(place, false), combiner, builder.whole(carried.buffer, true)});
}

}  // namespace nvfuser::kir
