// Which accesses of a vectorized loop are vectors.

#include <algorithm>

#include "schedule/kernel_reader.h"
#include "support/require.h"

namespace nvfuser {
namespace {

class VectorChecker {
 public:
  VectorChecker(const Schedule& schedule, const Graph& graph, const PlacedTensor& placed, Stage& stage, size_t depth)
      : schedule_(schedule),
        graph_(graph),
        placed_(placed),
        stage_(stage),
        loop_(schedule.loops[stage.loops[depth]]),
        depth_(depth) {}

  void check() && {
    NVF_REQUIRE(width() == floor_pow2(width()), "{} is vectorized, so its extent must be a power of two, but it is {}",
                named(), width());
    bool stores = false;
    for (const Storage& storage : stage_.storages) {
      if (storage.place == Storage::Place::Registers || !storage.offset.mentions(element())) continue;
      require_vector(storage.offset, placed_.node, "its own elements");
      stores = true;
    }
    bool gathers = false;
    for (ValueId id = 0; id < stage_.flow.size(); ++id) gathers |= !choose(id);
    NVF_REQUIRE(!gathers || loads_matrices() || stores || !stage_.vector_loads.empty(),
                "{} is vectorized, but the elements that it reads along that axis are not neighbours in memory",
                named());
  }

 private:
  /// Its elements lie in pairs, or down a column.
  bool loads_matrices() const { return placed_.tensor->copyType() == LoadStoreOpType::LdMatrix; }
  Symbol element() const { return loop_.position.as_symbol(); }
  int64_t width() const { return loop_.extent.value; }
  std::string named() const { return placed_.named(depth_); }

  bool is_aligned(const Index& offset, const Node& node) const {
    const int64_t size = dataTypeSize(node.dtype);
    const int64_t widest = std::min(width(), Node::kVectorBytes / size);
    return vector_width(offset, element(), width(), std::max<int64_t>(node.alignment / size, 1)) == widest;
  }

  void require_vector(const Index& offset, NodeId node, std::string_view what) const {
    NVF_REQUIRE(is_contiguous(offset, element(), width()),
                "{} is vectorized by {}, but for these sizes and strides {} along it are not neighbours in memory",
                named(), width(), what);
    NVF_REQUIRE(is_aligned(offset, graph_[node]),
                "{} is vectorized by {}, but for these sizes, strides and addresses {} make a misaligned vector",
                named(), width(), what);
  }

  /// Returns false for a load from memory that cannot be a vector.
  bool choose(ValueId id) {
    const Flow& load = stage_.flow[id];
    if (load.kind != FlowKind::Load) return true;
    const auto read = stage_.reads.find(id);
    const bool is_held = read != stage_.reads.end();
    const Storage::Place place =
        is_held ? schedule_.stages[read->second.stage].storages[0].place : Storage::Place::Global;
    const Index& offset = is_held ? read->second.offset : load.index;
    if (place == Storage::Place::Registers || !offset.mentions(element())) return true;
    if (!load.gathered.empty()) return is_contiguous(offset, element(), width());
    if (!loads_matrices() && stage_.flow.size() == 1 && !stage_.accumulators &&
        stage_.storages.back().place == Storage::Place::Registers)
      require_vector(offset, load.node, "the elements that it copies");
    // A misaligned vector is cut out of two aligned ones, which only global memory is sure to have room for.
    if (!is_contiguous(offset, element(), width()) || (is_held && !is_aligned(offset, graph_[load.node]))) return false;
    stage_.vector_loads.push_back(id);
    return true;
  }

  const Schedule& schedule_;
  const Graph& graph_;
  const PlacedTensor& placed_;
  Stage& stage_;
  const ScheduledLoop& loop_;
  size_t depth_;
};

}  // namespace

void check_vectors(Schedule& schedule, const Graph& graph, std::span<const StageDraft> drafts) {
  std::map<LoopId, const TensorView*> owners;
  for (size_t number = 0; Stage& stage : schedule.stages) {
    const PlacedTensor& placed = drafts[number++].placed;
    for (size_t depth = 0; depth < stage.loops.size(); ++depth) {
      if (schedule.loops[stage.loops[depth]].type != ParallelType::Vectorize) continue;
      const auto [owner, is_first] = owners.emplace(stage.loops[depth], placed.tensor);
      NVF_REQUIRE(is_first, "{} is vectorized, so {} cannot be inlined in it; parallelize before inlining",
                  placed.named(depth), owner->second->toString());
      const auto is_trivial = [&](LoopId id) { return schedule.loops[id].extent == 1; };
      NVF_REQUIRE(std::ranges::all_of(std::span(stage.loops).subspan(depth + 1), is_trivial) &&
                      (!stage.accumulators || stage.accumulators->depth <= depth),
                  "{} is vectorized, so it must be the innermost", placed.named(depth));
      VectorChecker(schedule, graph, placed, stage, depth).check();
    }
  }
}

}  // namespace nvfuser
