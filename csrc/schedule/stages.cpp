#include "schedule/stages.h"

#include <algorithm>

#include "ir/require.h"
#include "passes/transforms.h"

namespace nvfuser {
namespace {

constexpr int64_t kMostHeldElements = 1024;
constexpr int64_t kMostUnrolled = 256;

class ScheduleReader {
 public:
  ScheduleReader(const Fusion& fusion, const BoundFusion& bound) : graph_(bound.graph), is_stage_(graph_.size()) {
    NVF_REQUIRE(fusion.updates().empty(), "a fusion with in-place outputs cannot be scheduled by hand");
    for (const Expr* expr : fusion.exprs()) {
      NVF_REQUIRE(expr->kind() != OpKind::Scan && expr->kind() != OpKind::Scatter && expr->kind() != OpKind::Library,
                  "{} cannot be scheduled by hand", expr->opName());
    }
    for (const auto& [id, tensor] : bound.reductions) {
      if (graph_[id].kind == NodeKind::Reduce) tensors_.emplace(id, tensor);
    }
    for (size_t i = 0; const Output& output : graph_.outputs) {
      const Val* value = fusion.outputs()[i++];
      if (!output.node || product(output.shape) == 0) continue;
      NVF_REQUIRE(value->isA<TensorView>(), "a scheduled fusion's outputs must be tensors, but got {}",
                  value->toString());
      tensors_.emplace(*output.node, value->as<TensorView>());
    }
    for (const auto& entry : tensors_) is_stage_[entry.first] = true;
  }

  Schedule read(const Target& target) && {
    for (const auto& [id, tensor] : tensors_) size_launch(id, *tensor);
    pad_block(target);
    for (const auto& [id, tensor] : tensors_) schedule_.stages.push_back(read_stage(id, *tensor));
    return std::move(schedule_);
  }

 private:
  Transforms loop_transforms(NodeId id, const TensorView& tensor) const {
    const Shape& shape = domain_of(graph_, id);
    NVF_REQUIRE(shape.size() == tensor.getLogicalDomain().size(),
                "{} reduces nothing or repeats another output, which a schedule cannot express", tensor.toString());
    return {tensor.getLogicalDomain(), shape, tensor.getLoopDomain()};
  }

  void size_launch(NodeId id, const TensorView& tensor) {
    const Shape extents = loop_transforms(id, tensor).transformed_shape();
    for (int64_t axis = 0; axis < tensor.nDims(); ++axis) {
      const ParallelType type = tensor.axis(axis)->getParallelType();
      const bool is_unrolled = type == ParallelType::Unroll || type == ParallelType::Vectorize;
      NVF_REQUIRE(!is_unrolled || (tensor.axis(axis)->extent()->constantInt() && extents[axis] <= kMostUnrolled),
                  "{}: axis {} is {}, so it needs a constant extent of at most {}", tensor.toString(), axis, type,
                  kMostUnrolled);
      if (!is_launch_index(type)) continue;
      NVF_REQUIRE(std::ranges::count(tensor.getLoopDomain(), type, &IterDomain::getParallelType) == 1,
                  "{}: axis {} is not the only one bound to {}", tensor.toString(), axis, type);
      NVF_REQUIRE(is_thread_index(type) || !tensor.axis(axis)->isReduction(),
                  "{}: axis {} is reduced across blocks, which only automatic plans do", tensor.toString(), axis);
      NVF_REQUIRE(extents[axis] < (type == ParallelType::BIDx ? int64_t{1} << 31 : 65536),
                  "{}: axis {} has extent {}, too many for {}", tensor.toString(), axis, extents[axis], type);
      schedule_.launch[type] =
          std::max(schedule_.extent(type), is_thread_index(type) ? ceil_pow2(extents[axis]) : extents[axis]);
    }
  }

  void pad_block(const Target& target) {
    const int64_t others = schedule_.extent(ParallelType::TIDy) * schedule_.extent(ParallelType::TIDz);
    const int64_t threads = schedule_.extent(ParallelType::TIDx) * others;
    NVF_REQUIRE(
        threads <= target.threads_per_block,
        "the schedule needs {} threads in a block, with each index padded to a power of two, but the GPU has {}",
        threads, target.threads_per_block);
    if (threads < kWarp) schedule_.launch[ParallelType::TIDx] = kWarp / others;  // shuffles need whole warps
  }

  Stage read_stage(NodeId id, const TensorView& tensor) const {
    const Transforms transforms = loop_transforms(id, tensor);
    Stage stage{.node = id, .is_output = std::ranges::count(graph_.outputs, id, &Output::node) != 0};
    std::vector<Index> positions;
    for (int64_t axis = 0; const int64_t extent : transforms.transformed_shape()) {
      const IterDomain* loop = tensor.axis(axis);
      const ParallelType type = loop->getParallelType();
      const bool is_bound = is_launch_index(type);
      positions.push_back(Index::counter(is_bound ? format_as(type) : coordinate_name(axis, 'i'), extent));
      stage.axes.push_back({positions.back(), extent, type, loop->isReduction()});
      if (is_bound) stage.inside &= Condition::below(schedule_.position(type), Number::dynamic(extent));
      if (!is_bound && !loop->isReduction() && graph_[id].kind == NodeKind::Reduce) {
        stage.held_slot = stage.held_slot * extent + positions.back();
        stage.held_elements *= extent;
        NVF_REQUIRE(stage.held_elements <= kMostHeldElements,
                    "{}: with axis {} serial, each thread would hold over {} results; parallelize it",
                    tensor.toString(), axis, kMostHeldElements);
      }
      ++axis;
    }
    const IndexMap map = transforms.backward(positions);
    stage.inside &= map.valid;
    stage.flow = evaluate(graph_, std::vector<Anchor>{{id, map.coordinates}}, is_stage_);
    for (ValueId value = 0; value < stage.flow.size(); ++value) {
      const Flow& load = stage.flow[value];
      if (load.kind == FlowKind::Load && is_stage_[load.node]) stage.read_slots[value] = slot_read(load, tensor);
    }
    return stage;
  }

  /// Where the reading thread holds an element of an earlier stage, which it must have computed itself.
  Index slot_read(const Flow& load, const TensorView& reader) const {
    const TensorView& tensor = *tensors_.at(load.node);
    NVF_REQUIRE(graph_[load.node].kind == NodeKind::Reduce,
                "{} reads the output {}; give that output a copy of its own", reader.toString(), tensor.toString());
    std::vector<Index> logical;
    for (size_t next = 0; const IterDomain* id : tensor.getLogicalDomain()) {
      logical.push_back(id->isReduction() ? Index() : load.coordinates[next++]);
    }
    const std::vector<Index> positions = loop_transforms(load.node, tensor).forward(logical);
    const Stage& producer = *std::ranges::find(schedule_.stages, load.node, &Stage::node);
    Index slot;
    for (size_t axis = 0; axis < positions.size(); ++axis) {
      const ScheduledAxis& own = producer.axes[axis];
      if (own.is_reduced) continue;
      if (!is_launch_index(own.type)) slot = slot * own.extent + positions[axis];
      NVF_REQUIRE(!is_launch_index(own.type) || positions[axis] == own.position,
                  "{}: axis {} is bound to {}, but {} would read it from other threads; bind their axes alike",
                  tensor.toString(), axis, own.type, reader.toString());
    }
    return slot;
  }

  const Graph& graph_;
  std::vector<bool> is_stage_;
  std::map<NodeId, const TensorView*> tensors_;
  Schedule schedule_;
};

}  // namespace

int64_t Schedule::extent(ParallelType type) const {
  const auto found = launch.find(type);
  return found == launch.end() ? 1 : found->second;
}

Index Schedule::position(ParallelType type) const { return Index::counter(format_as(type), extent(type)); }

Schedule read_schedule(const Fusion& fusion, const BoundFusion& bound, const Target& target) {
  return ScheduleReader(fusion, bound).read(target);
}

}  // namespace nvfuser
