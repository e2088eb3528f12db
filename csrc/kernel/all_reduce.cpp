#include "kernel/all_reduce.h"

#include "ir/require.h"

namespace nvfuser::kir {
namespace {

constexpr int64_t kWarp = 32;

/// The combiner as a lambda.
Value combining(const Accumulator& accumulator, DataType dtype) {
  const std::string body = fmt::format(fmt::runtime(accumulator.combiner->cuda_for(kindOf(dtype))), "a", "b");
  return call(fmt::format("[](auto a, auto b) {{{{ return {}; }}}}", body), DataType::Null, {});
}

std::string geometry(const Team& team) {
  return fmt::format("Team<{}, {}, {}>", team.stride, team.size, team.block_threads);
}

int64_t warps_in(const Team& team) { return ceil_div(team.stride * team.size, std::max(team.stride, kWarp)); }

/// All publish before any collects, so that they share one barrier.
void exchange(Builder& builder, const Team& team, std::span<const Accumulator> accumulators, Space reach,
              int64_t copies) {
  const std::string_view level = reach == Space::Block ? "block" : reach == Space::Cluster ? "cluster" : "grid";
  const std::string arguments = geometry(team) + (reach == Space::Cluster ? fmt::format(", {}", team.parts) : "");
  std::vector<BufferId> meeting_places;
  for (const Accumulator& accumulator : accumulators) {
    const Buffer own = builder.buffer(accumulator.buffer);
    const int64_t elements = copies * own.elements * team.block_threads / team.size;
    const BufferId place = meeting_places.emplace_back(builder.scratch("partials", own.dtype, elements, reach));
    builder.add(Evaluate{call(fmt::format("{}_publish<{}>({{0}}, {{1}})", level, arguments), DataType::Null,
                              {builder.whole(accumulator.buffer, false), builder.whole(place, true)})});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    const DataType dtype = builder.buffer(accumulator.buffer).dtype;
    if (reach == Space::Grid) builder.fill(accumulator.buffer, identity_of(*accumulator.combiner, dtype));
    builder.add(Evaluate{call(fmt::format("{}_collect<{}>({{0}}, {{1}}, {{2}})", level, arguments), DataType::Null,
                              {builder.whole(accumulator.buffer, true), builder.whole(meeting_places[i++], false),
                               combining(accumulator, dtype)})});
  }
}

void reduce_in_block(Builder& builder, const Team& team, std::span<const Accumulator> accumulators) {
  if (team.size == 1) return;
  if (team.stride < kWarp) {
    for (const Accumulator& accumulator : accumulators) {
      const Value combiner = combining(accumulator, builder.buffer(accumulator.buffer).dtype);
      builder.add(Evaluate{call(fmt::format("warp_reduce<{}>({{0}}, {{1}})", geometry(team)), DataType::Null,
                                {builder.whole(accumulator.buffer, true), combiner})});
    }
  }
  if (warps_in(team) > 1) exchange(builder, team, accumulators, Space::Block, warps_in(team));
}

}  // namespace

Accumulator declare_accumulator(Builder& builder, const ElementwiseOp& combiner, DataType dtype, int64_t elements) {
  const BufferId buffer = builder.local("total", dtype, elements);
  builder.fill(buffer, identity_of(combiner, dtype));
  return {buffer, &combiner};
}

void accumulate(Builder& builder, const Accumulator& accumulator, const Index& slot, Value value) {
  const DataType dtype = value.dtype;
  builder.add(Store{accumulator.buffer, slot,
                    apply(*accumulator.combiner, dtype, {builder.load(accumulator.buffer, slot), std::move(value)})});
}

void all_reduce(Builder& builder, const Team& team, std::span<const Accumulator> accumulators) {
  reduce_in_block(builder, team, accumulators);
  if (team.reach == Space::Cluster) exchange(builder, team, accumulators, Space::Cluster, team.parts);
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
  const Value combiner = combining(carried, own.dtype);
  builder.add(Evaluate{call(fmt::format("scan_publish<{}>({{0}}, {{1}}, {{2}})", arguments), DataType::Null,
                            {builder.whole(values, true), builder.whole(place, true), combiner})});
  builder.add(Evaluate{
      call(fmt::format("scan_collect<{}>({{0}}, {{1}}, {{2}}, {{3}})", arguments), DataType::Null,
           {builder.whole(values, true), builder.whole(place, false), combiner, builder.whole(carried.buffer, true)})});
}

}  // namespace nvfuser::kir
