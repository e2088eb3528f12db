#include "lower/all_reduce.h"

#include "plan/workload.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

/// The combiner as a lambda.
Value combining(const Accumulator& accumulator) {
  const std::string body = fmt::format(fmt::runtime(accumulator.combiner), "a", "b");
  return call(fmt::format("[](auto a, auto b) {{{{ return {}; }}}}", body), DataType::Null, {});
}

std::string geometry(const ReductionGroup& group) {
  return fmt::format("ReductionGroup<{}, {}, {}>", group.stride, group.size, group.block_threads);
}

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

/// A buffer through which threads exchange accumulators like this one.
BufferId exchange_buffer(Builder& builder, const Accumulator& accumulator, int64_t elements, Space space) {
  return typed_like(builder, builder.scratch("partials", builder.buffer(accumulator.buffer).dtype, elements, space),
                    accumulator);
}

/// All publish before any collects, so that they share one barrier.
void exchange_in_block(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                       const Index& iteration, const Condition& collects = {}) {
  const int64_t elements = group.block_exchange_elements();
  const Index first = group.is_in_loop ? iteration % 2 * (elements / 2) : Index();
  std::vector<Value> buffers;
  for (const Accumulator& accumulator : accumulators) {
    const BufferId buffer = exchange_buffer(builder, accumulator, elements, Space::Block);
    builder.buffer(buffer).is_alternating = group.is_in_loop;
    buffers.push_back(builder.whole(buffer, false, first));
    run(builder, "block_publish", geometry(group),
        {builder.whole(accumulator.buffer, false), builder.whole(buffer, true, first)});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    builder.guard(collects, [&] {
      run(builder, "block_collect", geometry(group),
          {builder.whole(accumulator.buffer, true), buffers[i++], combining(accumulator)});
    });
  }
}

/// A cluster's barrier would first wait for all of a block's stores to reach memory. So each block writes into the
/// others' shared memory, and they wait on an mbarrier.
void exchange_in_cluster(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                         const Index& iteration, const Condition& collects = {}) {
  const std::string arguments = fmt::format("{}, {}", geometry(group), group.blocks_per_row);
  std::vector<BufferId> buffers;
  for (const Accumulator& accumulator : accumulators) {
    const Buffer& own = builder.buffer(accumulator.buffer);
    const int64_t words = group.cluster_exchange_words(own.fields * dataTypeSize(own.dtype));
    buffers.push_back(builder.scratch("dsmem", DataType::Int32, words, Space::Cluster));
    run(builder, "cluster_publish", arguments,
        {builder.whole(accumulator.buffer, false), builder.whole(buffers.back(), true), index_value(iteration)});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    builder.guard(collects, [&] {
      run(builder, "cluster_collect", arguments,
          {builder.whole(accumulator.buffer, true), builder.whole(buffers[i++], false), index_value(iteration),
           combining(accumulator)});
    });
  }
}

/// The group's size is an argument of the kernel.
void reduce_in_any_group(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators) {
  const std::string warps = std::to_string(group.most_threads / kWarp);
  const Value size = opaque_size("group", group.size);
  std::vector<BufferId> buffers;
  for (const Accumulator& accumulator : accumulators) {
    buffers.push_back(exchange_buffer(builder, accumulator, group.block_exchange_elements(), Space::Block));
    run(builder, "general_publish", warps,
        {builder.whole(accumulator.buffer, true), builder.whole(buffers.back(), true), size, combining(accumulator)});
  }
  for (size_t i = 0; const Accumulator& accumulator : accumulators) {
    run(builder, "general_collect", warps,
        {builder.whole(accumulator.buffer, true), builder.whole(buffers[i++], false), size, combining(accumulator)});
  }
}

void reduce_in_block(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                     const Index& iteration = {}) {
  if (group.most_threads) return reduce_in_any_group(builder, group, accumulators);
  if (group.size == 1) return;
  if (group.stride < kWarp) {
    for (const Accumulator& accumulator : accumulators) {
      run(builder, "warp_reduce", geometry(group), {builder.whole(accumulator.buffer, true), combining(accumulator)});
    }
  }
  if (group.warps() > 1) exchange_in_block(builder, group, accumulators, iteration);
}

/// The group and the accumulators that are combined: those given, or what they regroup into. See device/regroup.cuh.
class Grouping {
 public:
  Grouping(Builder& builder, const ReductionGroup& given_group, std::span<const Accumulator> given)
      : group(given_group.combining()),
        accumulators(given.begin(), given.end()),
        builder_(builder),
        given_group_(given_group),
        given_(given) {
    if (!given_group.regroups) return;
    for (Accumulator& single : accumulators)
      single.buffer = typed_like(builder, builder.local("single", builder.buffer(single.buffer).dtype, 1), single);
  }

  /// Moves what has been accumulated into `accumulators`.
  void enter() {
    if (!given_group_.regroups) return;
    std::vector<BufferId> buffers;
    for (const Accumulator& accumulator : given_) {
      buffers.push_back(exchange_buffer(builder_, accumulator, given_group_.regrouping_elements(), Space::Block));
      run(builder_, "regroup_publish", geometry(given_group_),
          {builder_.whole(accumulator.buffer, true), builder_.whole(buffers.back(), true), combining(accumulator)});
    }
    for (size_t i = 0; const Accumulator& single : accumulators) {
      run(builder_, "regroup_collect", with_count(),
          {builder_.whole(single.buffer, true), builder_.whole(buffers[i++], false), combining(single)});
    }
  }

  /// Gives `accumulators` back to every member of the given group.
  void leave() {
    if (!given_group_.regroups) return;
    std::vector<BufferId> buffers;
    for (const Accumulator& single : accumulators) {
      buffers.push_back(exchange_buffer(builder_, single, group.results(), Space::Block));
      run(builder_, "ungroup_publish", with_count(),
          {builder_.whole(single.buffer, false), builder_.whole(buffers.back(), true)});
    }
    for (size_t i = 0; const Accumulator& accumulator : given_) {
      run(builder_, "ungroup_collect", geometry(given_group_),
          {builder_.whole(accumulator.buffer, true), builder_.whole(buffers[i++], false)});
    }
  }

  ReductionGroup group;
  std::vector<Accumulator> accumulators;

 private:
  std::string with_count() const { return fmt::format("{}, {}", geometry(given_group_), given_group_.accumulators); }

  Builder& builder_;
  const ReductionGroup& given_group_;
  std::span<const Accumulator> given_;
};

/// The bits of a float: the count by Average::kScale, or the reciprocal of that.
int64_t scaled_count(int64_t count, int64_t is_inverse) {
  const double divisor = static_cast<double>(count) * 0x1p-20;
  return std::bit_cast<uint32_t>(static_cast<float>(is_inverse ? 1 / divisor : divisor));
}

}  // namespace

Accumulator declare_accumulator(Builder& builder, const ReductionOp& op, DataType dtype, int64_t elements) {
  if (&op == &kMean) return declare_record(builder, "Average", kAverageFields, dtype, elements);
  Accumulator accumulator{builder.local("acc", dtype, elements), op.combiner().cuda_for(kindOf(dtype)),
                          constant(op.identity_in(dtype), dtype)};
  builder.fill(accumulator.buffer, accumulator.identity);
  return accumulator;
}

Accumulator declare_record(Builder& builder, const std::string& type, int64_t fields, DataType dtype,
                           int64_t elements) {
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

BufferId means_of(Builder& builder, BufferId averages, Traced count) {
  const auto scaled = [&](bool is_inverse) {
    return dynamic_constant({Traced::apply<scaled_count>(count, is_inverse)}, DataType::Float);
  };
  std::vector<Value> operands{{}, scaled(false), scaled(true)};
  const int64_t elements = builder.buffer(averages).elements;
  const BufferId means = builder.local("mean", DataType::Float, elements);
  builder.loop("slot", elements, LoopKind::Unrolled, [&](const Index& slot) {
    operands[0] = builder.load(averages, slot);
    builder.add(Store{means, slot, call("{0}.mean({1}, {2})", DataType::Float, operands)});
  });
  return means;
}

void all_reduce(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                const Index& iteration) {
  if (accumulators.empty()) return;
  Grouping grouping(builder, group, accumulators);
  grouping.enter();
  reduce_in_block(builder, grouping.group, grouping.accumulators, iteration);
  if (group.split == Split::Cluster) exchange_in_cluster(builder, grouping.group, grouping.accumulators, iteration);
  grouping.leave();
}

void reduce_to_leaders(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                       const Index& iteration, const Index& member) {
  // In a cluster, each of the first members sends the block's results to one peer.
  if (group.size > 1)
    exchange_in_block(builder, group, accumulators, iteration, Condition::below(member, group.blocks_per_row));
  if (group.split == Split::Cluster)
    exchange_in_cluster(builder, group, accumulators, iteration, Condition::below(member, 1));
}

void reduce_across_launches(Builder& builder, const ReductionGroup& group, std::span<const Accumulator> accumulators,
                            const GridPlace& place, const Condition& is_own_launch,
                            const std::function<void()>& accumulate, const std::function<void()>& meanwhile) {
  Grouping grouping(builder, group, accumulators);
  const Value blocks_per_row = index_value(Number::dynamic(group.blocks_per_row));
  std::vector<BufferId> places;
  builder.guard(is_own_launch, [&] {
    accumulate();
    grouping.enter();
    reduce_in_block(builder, grouping.group, grouping.accumulators);
    for (const Accumulator& accumulator : grouping.accumulators) {
      places.push_back(exchange_buffer(builder, accumulator, place.blocks * grouping.group.results(), Space::Grid));
      run(builder, "grid_publish", geometry(grouping.group),
          {builder.whole(accumulator.buffer, false), builder.whole(places.back(), true), index_value(place.row_block),
           index_value(place.column_block), blocks_per_row});
    }
    builder.add(Return{});
  });
  meanwhile();
  for (size_t i = 0; const Accumulator& accumulator : grouping.accumulators) {
    builder.fill(accumulator.buffer, accumulator.identity);
    run(builder, "grid_collect", geometry(grouping.group),
        {builder.whole(accumulator.buffer, true), builder.whole(places[i++], false), index_value(place.row_block),
         blocks_per_row, combining(accumulator)});
  }
  // Members share out the blocks' partial results, which leaves one more block reduction to do.
  reduce_in_block(builder, grouping.group, grouping.accumulators);
  grouping.leave();
}

void scan_tile(Builder& builder, const ReductionGroup& group, BufferId values, int64_t width,
               const Accumulator& carried) {
  const Buffer own = builder.buffer(values);
  const int64_t elements = own.elements / width * group.warps() * group.block_threads / group.size;
  const BufferId place = builder.scratch("partials", own.dtype, elements, Space::Block);
  const std::string arguments =
      fmt::format("{}, {}, {}", geometry(group), builder.buffer(carried.buffer).elements, width);
  const Value combiner = combining(carried);
  run(builder, "scan_publish", arguments, {builder.whole(values, true), builder.whole(place, true), combiner});
  run(builder, "scan_collect", arguments,
      {builder.whole(values, true), builder.whole(place, false), combiner, builder.whole(carried.buffer, true)});
}

}  // namespace nvfuser::kir
