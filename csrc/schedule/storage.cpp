// Where each stage leaves its results, and whether its readers can get them from there.

#include <algorithm>

#include "schedule/kernel_reader.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Place = Storage::Place;

constexpr int64_t kMostHeld = 1024;
/// Of a tensor in global memory, a thread keeps this many elements for its own later use.
constexpr int64_t kMostKept = 64;

/// Where a load of a stage's flow is in its general flow. It is empty unless that has one load which this must be.
std::span<const Index> general_coordinates(const StageDraft& draft, const Dataflow& flow, const Flow& load) {
  const auto is_alike = [&](const Flow& value) { return value.kind == FlowKind::Load && value.node == load.node; };
  const std::vector<Flow>& general = draft.general_flow.values;
  const bool is_only =
      std::ranges::count_if(flow.values, is_alike) == 1 && std::ranges::count_if(general, is_alike) == 1;
  const Substitution at_point = at_coordinates(draft.placed.nest.root_coordinates(draft.point));
  for (const Flow& value : general) {
    if (!is_alike(value) || !value.gathered.empty()) continue;
    if (is_only || std::ranges::equal(substitute(value.coordinates, at_point), load.coordinates))
      return value.coordinates;
  }
  return {};
}

class Placer {
 public:
  Placer(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, size_t number)
      : schedule_(schedule),
        graph_(graph),
        drafts_(drafts),
        number_(number),
        placed_(drafts[number].placed),
        stage_(schedule.stages[number]) {}

  /// `shared_bytes` are those left for it and later stages.
  void place(int64_t& shared_bytes) && {
    if (placed_.partials >= 0) return stage_.storages.push_back(partials());
    find_reads();
    const MemoryType memory = placed_.tensor->getMemoryType();
    if (memory == MemoryType::Shared) return hold_in_shared_memory(shared_bytes);
    const std::vector<bool> is_kept = kept_loops(false);
    if (memory == MemoryType::Local) {
      NVF_REQUIRE(crossing_.empty(), "{}; bind their axes alike, or put it in shared memory", crossing_);
      if (const auto depth = outgrows(is_kept, kMostHeld))
        fail("{} makes each thread hold over {} elements; inline or parallelize it", placed_.named(*depth), kMostHeld);
      return hold({Place::Registers}, is_kept, {});
    }
    Storage global = in_global_memory(placed_.node, placed_.nest.coordinates(drafts_[number_].result_point));
    if (!reads_.empty() && crossing_.empty() && !outgrows(is_kept, kMostKept)) {
      hold({Place::Registers}, is_kept, {});
    } else if (!reads_.empty()) {
      for (const auto& [type, extent] : schedule_.launch) {
        NVF_REQUIRE(!isParallelTypeBlockDim(type) || binds(type),
                    "{}: no axis is bound to {}, so {} would read it from another block", placed_.tensor->toString(),
                    type, drafts_[reads_[0].stage].placed.tensor->toString());
      }
      global.is_exchanged = !crossing_.empty() || !global.is_writer.is_true();
      for (const Read& read : reads_) {
        Stage& reader = schedule_.stages[read.stage];
        reader.reads[read.value] = {number_, reader.flow[read.value].index};
      }
    }
    stage_.storages.push_back(std::move(global));
  }

 private:
  struct Read {
    size_t stage;
    ValueId value;
    /// There is a value for each axis of the nest.
    std::vector<Index> values;
  };

  const Index& position(size_t depth) const { return schedule_.loops[stage_.loops[depth]].position; }
  bool tells_apart(size_t depth) const { return placed_.extent(depth) > 1 && !placed_.reduces(depth); }

  /// Whether threads or blocks that differ in this index have different results.
  bool binds(ParallelType type) const {
    return std::ranges::any_of(placed_.path.depths, [&](size_t depth) {
      return placed_.types[depth] == type &&
             (isParallelTypeBlockDim(type) ? placed_.extent(depth) > 1 : tells_apart(depth));
    });
  }

  Condition is_first(bool of_blocks_too) const {
    Condition first;
    for (const auto& [type, extent] : schedule_.launch) {
      if (!binds(type) && (of_blocks_too || isParallelTypeThreadDim(type)))
        first &= Condition::below(schedule_.position(type), 1);
    }
    return first;
  }

  Storage in_global_memory(NodeId node, std::span<const Index> coordinates) const {
    return {.place = Place::Global,
            .node = node,
            .offset = offset_of(coordinates, graph_[node].strides),
            .is_writer = is_first(true)};
  }

  Storage partials() const {
    Index block;
    Condition takes_part;
    for (const size_t depth : placed_.path.depths) {
      if (!placed_.reduces(depth) || !isParallelTypeBlockDim(placed_.types[depth])) continue;
      block = block * Number::dynamic(placed_.extent(depth)) + position(depth);
      takes_part &= Condition::below(position(depth), Number::dynamic(placed_.extent(depth)));
    }
    std::vector<Index> coordinates = placed_.nest.coordinates(drafts_[number_].result_point);
    coordinates.insert(coordinates.begin(), block);
    Storage storage = in_global_memory(placed_.partials, coordinates);
    storage.is_writer &= takes_part;
    return storage;
  }

  void find_reads() {
    for (size_t reader = number_ + 1; reader < drafts_.size(); ++reader) {
      const Dataflow& flow = schedule_.stages[reader].flow;
      for (ValueId id = 0; id < flow.size(); ++id) {
        if (flow[id].kind != FlowKind::Load || flow[id].node != placed_.node) continue;
        const StageDraft& draft = drafts_[reader];
        const std::span<const Index> in_general = general_coordinates(draft, flow, flow[id]);
        reads_.push_back(
            {reader, id, placed_.nest.forward(flow[id].coordinates, in_general, draft.placed.nest, draft.point)});
        check(reads_.back());
      }
    }
  }

  /// An element is there for a reader in the block that made it, and in the same iteration of any loop they share.
  void check(const Read& read) {
    const size_t common = common_loops_of(stage_, schedule_.stages[read.stage]);
    NVF_REQUIRE(common >= stage_.scope,
                "{} is inlined in a loop that {} is outside of, which reads it in place of its TMA store; inline the "
                "stored tensor as far",
                placed_.named(common), drafts_[read.stage].placed.tensor->toString());
    for (const size_t depth : placed_.path.depths) {
      if (!tells_apart(depth) || read.values[placed_.nest.loops()[depth]] == position(depth)) continue;
      const ParallelType type = placed_.types[depth];
      const std::string reader = drafts_[read.stage].placed.tensor->toString();
      if (isParallelTypeBlockDim(type)) {
        fail("{} is bound to {}, but {} would read it from other blocks; bind their axes alike", placed_.named(depth),
             type, reader);
      } else if (isParallelTypeThreadDim(type)) {
        crossing_ = fmt::format("{} is bound to {}, but {} would read it from other threads", placed_.named(depth),
                                type, reader);
      } else if (depth < common) {
        fail("{} shares its loop with {}, which would read the elements of other iterations", placed_.named(depth),
             reader);
      }
    }
  }

  /// The loops whose positions all have their elements stored at once. An extent of 1 counts like any other, so that
  /// the layout does not depend on it.
  std::vector<bool> kept_loops(bool for_whole_block) const {
    std::vector<bool> is_kept;
    for (size_t depth = 0; const ParallelType type : placed_.types) {
      const bool is_inside =
          isParallelTypeThread(type) ? for_whole_block && isParallelTypeThreadDim(type) : depth >= stage_.scope;
      is_kept.push_back(is_inside && !placed_.reduces(depth));
      ++depth;
    }
    return is_kept;
  }

  /// Going outwards, the loop that takes the elements past `limit`.
  std::optional<size_t> outgrows(const std::vector<bool>& is_kept, int64_t limit) const {
    for (size_t depth = is_kept.size(); depth-- > 0;) {
      if (is_kept[depth] && (limit /= placed_.extent(depth)) == 0) return depth;
    }
    return std::nullopt;
  }

  void hold(Storage storage, const std::vector<bool>& is_kept, const Domain& allocation) {
    const std::vector<Nest::Axis> axes = placed_.nest.storage_axes(is_kept, allocation);
    const auto offset_at = [&](const std::vector<Index>& values) {
      Index offset;
      for (const Nest::Axis axis : axes) offset = offset * placed_.nest.extent(axis).value + values[axis];
      return offset;
    };
    storage.elements = 1;
    for (const Nest::Axis axis : axes) storage.elements *= placed_.nest.extent(axis).value;
    storage.offset = offset_at(drafts_[number_].result_point.values);
    stage_.storages.push_back(std::move(storage));
    for (const Read& read : reads_) schedule_.stages[read.stage].reads[read.value] = {number_, offset_at(read.values)};
  }

  void hold_in_shared_memory(int64_t& bytes_left) {
    const TensorView& tensor = *placed_.tensor;
    const int64_t size = dataTypeSize(tensor.dtype());
    const std::vector<bool> is_kept = kept_loops(true);
    if (const auto depth = outgrows(is_kept, bytes_left / size)) {
      fail("{} makes it outgrow the {} bytes of shared memory that are left in a block; inline it, or split it smaller",
           placed_.named(*depth), bytes_left);
    }
    const Condition is_writer = is_first(false);
    hold({.place = Place::Shared, .is_writer = is_writer, .is_exchanged = !crossing_.empty() || !is_writer.is_true()},
         is_kept, tensor.hasAllocation() ? tensor.getMaybeAllocationDomain() : Domain());
    bytes_left -= round_up(stage_.storages[0].elements * size, Node::kVectorBytes);
  }

  Schedule& schedule_;
  const Graph& graph_;
  std::span<const StageDraft> drafts_;
  size_t number_;
  const PlacedTensor& placed_;
  Stage& stage_;
  std::vector<Read> reads_;
  /// Unless it is empty, it says how some thread reads another's element.
  std::string crossing_;
};

}  // namespace

void place_results(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, const Target& target) {
  int64_t shared_bytes = target.shared_bytes_per_block;
  for (size_t stage = 0; stage < drafts.size(); ++stage) Placer(schedule, graph, drafts, stage).place(shared_bytes);
}

void check_shared_memory(const Schedule& schedule, std::span<const StageDraft> drafts, const Target& target) {
  constexpr int64_t kMbarrierBytes = 8;
  int64_t bytes = 0;
  for (size_t number = 0; const Stage& stage : schedule.stages) {
    const TensorView& tensor = *drafts[number++].placed.tensor;
    const Storage& storage = stage.storages[0];
    if (storage.place != Place::Shared) continue;
    // At worst, nearly all of its alignment is lost ahead of it.
    bytes += round_up(storage.elements * dataTypeSize(tensor.dtype()), Node::kVectorBytes) + storage.alignment -
             Node::kVectorBytes;
    if (stage.is_tile_load()) bytes += 2 * round_up(stage.ring->slots * kMbarrierBytes, Node::kVectorBytes);
    NVF_REQUIRE(bytes <= target.shared_bytes_per_block,
                "{}: with it, the tiles and circular buffers need {} bytes of shared memory in a block, but the GPU "
                "has {}; use fewer stages or smaller tiles",
                tensor.toString(), bytes, target.shared_bytes_per_block);
  }
}

}  // namespace nvfuser
