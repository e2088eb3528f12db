// Which stages are TMA copies, and whether shared memory holds their tiles as the hardware lays them out.

#include "schedule/boxes.h"
#include "schedule/index_search.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using enum ParallelType;

bool is_tma_copy(const TensorView& tensor) { return tensor.copyType() == LoadStoreOpType::CpAsyncBulkTensorTile; }

const TensorView& source_of(const TensorView& copy) { return *copy.definition()->input(0)->as<TensorView>(); }

class TileCopyReader {
 public:
  TileCopyReader(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts, size_t number)
      : schedule_(schedule),
        graph_(graph),
        drafts_(drafts),
        number_(number),
        placed_(drafts[number].placed),
        stage_(schedule.stages[number]),
        name_(placed_.tensor->toString()),
        is_store_(placed_.tensor->getMemoryType() == MemoryType::Global) {}

  void read(const Target& target) && {
    NVF_REQUIRE(target.has_tma(), "{}: TMA needs a GPU of compute capability 9.0 or later, but this is for sm_{}",
                name_, target.architecture);
    check_neighbours();
    std::vector<Index> positions;
    for (const LoopId id : stage_.loops) {
      const ScheduledLoop& loop = schedule_.loops[id];
      positions.push_back(loop.type == Bulk ? Index() : loop.position);
      if (loop.type == Bulk) tile_.push_back({loop.position.as_symbol(), loop.extent.value});
    }
    const Nest::Point corner = placed_.nest.backward(positions);
    const NodeId node = is_store_ ? stage_.node : stage_.flow[0].node;
    const Boxes boxes(placed_, is_store_ ? *placed_.tensor : source_of(*placed_.tensor), graph_[node],
                      drafts_[number_].point, corner);
    NVF_REQUIRE(!is_store_ || !boxes.overshoots(),
                "{}: the element stride of a TMA store must divide its box, or it would write into the next box",
                name_);
    const int64_t bytes = boxes.map(0).first.box_elements() * dataTypeSize(graph_[node].dtype);
    NVF_REQUIRE(bytes <= target.shared_bytes_per_block && count_points(tile_) <= kMostPoints,
                "{}: its TMA tile outgrows the {} bytes of shared memory in a block", name_,
                target.shared_bytes_per_block);

    const size_t holder = is_store_ ? stage_.reads.at(0).stage : number_;
    Storage& shared = schedule_.stages[holder].storages[0];
    const auto [first, within] = separate_terms(is_store_ ? stage_.reads.at(0).offset : shared.offset, tile_);
    auto [map, coordinates] = boxes.map(
        swizzle_bytes(*drafts_[holder].placed.tensor, drafts_[holder].placed.nest, within, boxes.place_in_tile()));
    make_room(*drafts_[holder].placed.tensor, shared, first, map);
    stage_.tile = {is_store_, node, std::move(map), std::move(coordinates), first, corner.in_root};
  }

 private:
  /// TMA bypasses the ordering of a thread's own accesses to global memory.
  void check_neighbours() const {
    NVF_REQUIRE(stage_.flow.size() == 1 && stage_.flow[0].kind == FlowKind::Load,
                "{}: TMA cannot load a CPU scalar, which is in no memory", name_);
    const std::string source = source_of(*placed_.tensor).toString();
    NVF_REQUIRE(is_store_ || stage_.reads.empty(), "{}: TMA cannot load {}, which the same kernel writes", name_,
                source);
    NVF_REQUIRE(!is_store_ || !stage_.reads.empty(), "{}: TMA cannot store {}, which is reduced across blocks", name_,
                source);
  }

  /// Whether each element of the tile is `within` it where the hardware puts it, under a swizzle of `rows`.
  bool has_layout(const Index& within, const Index& dense, int64_t rows) const {
    // Holes that only the edges of the tensor make count as elements.
    std::vector<Bound> exists = stage_.computes.bounds();
    std::erase_if(exists, [&](const Bound& bound) { return !mentions_only(bound.index, tile_); });
    const int64_t size = dataTypeSize(placed_.tensor->dtype());
    return mentions_only(within, tile_) && holds_everywhere(tile_, [&](const Evaluator& value_of) {
             const auto is_hole = [&](const Bound& bound) { return value_of(bound.index) >= bound.limit.value; };
             const int64_t byte = value_of(dense) * size;
             return value_of(within) * size == (byte ^ (byte >> 7) % rows << 4) || std::ranges::any_of(exists, is_hole);
           });
  }

  int64_t swizzle_bytes(const TensorView& holder, const Nest& nest, const Index& within, const Index& dense) const {
    if (has_layout(within, dense, 1)) return 0;
    bool is_swizzled = false;
    std::vector<Nest::Step> steps = nest.steps();
    steps.insert(steps.end(), nest.side_steps().begin(), nest.side_steps().end());
    for (const Nest::Step& step : steps) {
      if (step.kind != OpKind::Swizzle) continue;
      is_swizzled = true;
      const int64_t rows = nest.extent(step.in[1]).value;
      if ((rows == 2 || rows == 4 || rows == 8) && has_layout(within, dense, rows)) return 16 * rows;
    }
    NVF_REQUIRE(!is_swizzled,
                "{}: its layout in shared memory is not one of TMA's swizzles{}. The tile must lie in the global "
                "tensor's order as [rest, s, 8 / s, s, 16 bytes], with an XOR of the two axes of extent s = 2, 4 or 8",
                holder.toString(), whose());
    fail(
        "{}: its layout in shared memory must hold each TMA tile{} unbroken, and in the global tensor's order; put the "
        "tile's axes innermost in its loops or its allocation domain",
        holder.toString(), whose());
  }

  /// The hardware moves whole tiles, even at the edges of the tensor.
  void make_room(const TensorView& holder, Storage& shared, const Index& first, const TensorMap& map) const {
    const int64_t pitch = first.multiple();
    NVF_REQUIRE(pitch == 0 || pitch >= map.box_elements(),
                "{}: its layout in shared memory must consist of whole TMA tiles{}, which have {} elements, but they "
                "start on multiples of {}",
                holder.toString(), whose(), map.box_elements(), pitch);
    NVF_REQUIRE(pitch * map.element_bytes % map.shared_alignment() == 0,
                "{}: in shared memory each TMA tile{} must start on a multiple of {} bytes, but they are {} apart",
                holder.toString(), whose(), map.shared_alignment(), pitch * map.element_bytes);
    shared.elements = pitch == 0 ? std::max(shared.elements, map.box_elements()) : round_up(shared.elements, pitch);
    shared.alignment = std::max(shared.alignment, map.shared_alignment());
  }

  std::string whose() const { return is_store_ ? fmt::format(" of {}", name_) : ""; }

  Schedule& schedule_;
  const Graph& graph_;
  std::span<const StageDraft> drafts_;
  size_t number_;
  const PlacedTensor& placed_;
  Stage& stage_;
  std::string name_;
  bool is_store_;
  /// The positions of the tile's loops.
  Counters tile_;
};

void check_tma_copy(const TensorView& copy) {
  const std::string name = copy.toString();
  const std::pair sides(source_of(copy).getMemoryType(), copy.getMemoryType());
  NVF_REQUIRE(sides == std::pair(MemoryType::Global, MemoryType::Shared) ||
                  sides == std::pair(MemoryType::Shared, MemoryType::Global),
              "{}: TMA copies it from {}, so one of the two must be in shared memory and the other in global memory",
              name, source_of(copy).toString());
  using enum DataType;
  NVF_REQUIRE(std::ranges::count(std::array{Double, Float, Half, BFloat16, Int, Int32}, copy.dtype()) != 0,
              "{}: TMA copies Double, Float, Half, BFloat16, Int and Int32, but not {}", name, copy.dtype());
}

}  // namespace

void check_copy_type(const TensorView& tensor) {
  for (int64_t axis = 0; axis < tensor.nDims(); ++axis) {
    const ParallelType type = tensor.axis(axis)->getParallelType();
    const auto require = [&](bool holds, std::string_view reason) {
      NVF_REQUIRE(holds, "{}: axis {} is {}", tensor.toString(), axis, reason);
    };
    require(type != Mma, "bound to mma, but no tensor-core instruction makes this tensor");
    require(type != Vectorize || !is_tma_copy(tensor), "vectorized, but TMA copies this tensor a tile at a time");
    if (type != Bulk) continue;
    require(!tensor.axis(axis)->isReduction(), "bound to tma, but it is reduced");
    require(is_tma_copy(tensor), "bound to tma, but no TMA copy makes this tensor");
    require(!tensor.axis(axis)->isBroadcast(), "bound to tma, but it is broadcast");
  }
  if (is_tma_copy(tensor)) check_tma_copy(tensor);
  if (tensor.copyType() != LoadStoreOpType::LdMatrix) return;
  NVF_REQUIRE(dataTypeSize(tensor.dtype()) == 2 && source_of(tensor).getMemoryType() == MemoryType::Shared &&
                  tensor.getMemoryType() == MemoryType::Local,
              "{}: load_matrix copies 16-bit elements from shared memory to local memory", tensor.toString());
}

void check_tile_loops(const PlacedTensor& placed) {
  for (size_t depth = 0; depth < placed.path.scope; ++depth) {
    NVF_REQUIRE(placed.types[depth] != Bulk,
                "{} cannot be inlined, since that loop is bound to tma; parallelize before inlining",
                placed.named(depth));
  }
  for (size_t depth = 0; is_tma_copy(*placed.tensor) && depth < placed.types.size(); ++depth) {
    NVF_REQUIRE(placed.types[depth] != Vectorize,
                "{} is vectorized by a tensor that shares that loop, but TMA copies a tile at a time",
                placed.named(depth));
  }
}

void read_tile_copies(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts,
                      const Target& target) {
  for (size_t number = 0; number < drafts.size(); ++number) {
    if (is_tma_copy(*drafts[number].placed.tensor)) TileCopyReader(schedule, graph, drafts, number).read(target);
  }
}

}  // namespace nvfuser
