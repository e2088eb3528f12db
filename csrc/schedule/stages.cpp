// Which tensors are stages, and of which kernel.

#include <algorithm>
#include <ranges>

#include "graph/bind.h"
#include "graph/rewrites.h"
#include "graph/views.h"
#include "ir/packing.h"
#include "ir/sharding.h"
#include "schedule/axis_pairs.h"
#include "schedule/kernel_reader.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Tensor = const TensorView*;

/// Evaluating a value recurses along the ops that are computed where they are used.
constexpr int kLongestChain = 1024;

class ScheduleReader {
 public:
  ScheduleReader(const Fusion& fusion, BoundFusion bound)
      : tensors_(fusion),
        tree_(share_loops(tensors_, &TensorView::getComputeAtPosition)),
        nodes_(std::move(bound.tensors)),
        result_{choose_layouts(return_views(std::move(bound.graph))), bound.argument_count} {
    NVF_REQUIRE(tree_.problem.empty(), "{}", tree_.problem);
  }

  ScheduledFusion read(const Target& target) && {
    const std::vector<ParallelType> types = loop_types();
    for (Tensor tensor : tensors_.tensors() | std::views::reverse) {
      check_copy_type(*tensor);
      if (tensor->definition()) place(*tensor, types);
    }
    int kernels = 0;
    for (Tensor tensor : tree_.order) kernels = std::max(kernels, classify(tensor) + 1);
    for (int kernel = 0; kernel < kernels; ++kernel) add_kernel(kernel, target);
    add_other_outputs();
    result_.is_stored = marks(stored_);
    return std::move(result_);
  }

 private:
  struct Role {
    bool is_stage;
    /// A reduction across blocks ends a kernel.
    int kernel = 0;
    /// How many loops a reader must be inside.
    size_t scope = 0;
    /// The longest run of ops that ends here, since an input or a stage.
    int chain = 1;
  };

  Graph& graph() { return result_.graph; }
  bool is_empty(Tensor tensor) { return graph()[nodes_.at(tensor)].elements() == 0; }

  std::vector<bool> marks(const std::vector<NodeId>& ids) {
    std::vector<bool> flags(graph().size());
    for (const NodeId id : ids) flags[id] = true;
    return flags;
  }

  NodeId add_copy(NodeId id) {
    const NodeId copy = graph().add_copy(id);
    graph().nodes[copy].strides = row_major_strides(graph()[id].shape);
    return copy;
  }

  std::vector<ParallelType> loop_types() const {
    std::vector<ParallelType> types(tree_.loop_count, ParallelType::Serial);
    for (Tensor tensor : tree_.order) {
      const LoopPath& path = tree_.paths.at(tensor);
      for (int64_t axis = 0; axis < tensor->nDims(); ++axis) {
        const ParallelType own = tensor->axis(axis)->getParallelType();
        if (own == ParallelType::Serial || own == ParallelType::Unswitch) continue;
        ParallelType& shared = types[path.loops[path.depths[axis]]];
        NVF_REQUIRE(shared == ParallelType::Serial || shared == own,
                    "{}: axis {} is {}, but a tensor that is inlined in that loop makes it {}", tensor->toString(),
                    axis, own, shared);
        shared = own;
      }
    }
    return types;
  }

  /// The consumer that makes the most iterations of the loops that they share.
  std::optional<Nest::Host> host_of(const TensorView& tensor, size_t scope) const {
    const PlacedTensor* best = nullptr;
    double most = 0;
    for (Tensor consumer : scope > 0 ? tensors_.consumers(&tensor) : std::vector<TensorView*>()) {
      // A reshape repeats nothing of itself, and its loops may come of other axes than its operand's.
      const bool is_followed = consumer->definition()->kind() != OpKind::Reshape ||
                               (placed_.at(consumer).nest.is_repeated() &&
                                std::ssize(pair_evaluated_axes(tensor, *consumer)) == consumer->rank());
      if (!is_followed) continue;
      double iterations = 1;
      for (size_t depth = 0; depth < scope; ++depth)
        iterations *= static_cast<double>(placed_.at(consumer).extent(depth));
      if (iterations > most) std::tie(best, most) = std::pair(&placed_.at(consumer), iterations);
    }
    return best ? std::optional<Nest::Host>({*best->tensor, best->nest}) : std::nullopt;
  }

  void place(const TensorView& tensor, const std::vector<ParallelType>& types) {
    const NodeId node = nodes_.at(&tensor);
    graph().nodes[node].strides = dense_strides(graph()[node].shape, tensor.memoryOrder());
    const NodeId evaluated = is_reduction(tensor) ? add_copy(nodes_.at(tensors_.producers(&tensor)[0])) : node;
    const LoopPath& path = tree_.paths.at(&tensor);
    PlacedTensor placed{&tensor, node, evaluated, path,
                        Nest(tensor, graph()[evaluated].shape, path, host_of(tensor, path.scope))};
    Shape partials = graph()[node].shape;
    partials.insert(partials.begin(), 1);
    for (size_t depth = 0; depth < path.loops.size(); ++depth) {
      placed.types.push_back(types[path.loops[depth]]);
      if (!placed.reduces(depth) || !isParallelTypeBlockDim(placed.types[depth])) continue;
      require_countable(placed.named(depth), Shape{product(partials), placed.extent(depth)});
      partials[0] *= placed.extent(depth);
    }
    if (partials[0] > 1) {
      const ReductionOp* op = &reduction_named(tensor.definition()->opName());
      placed.partials = graph().add({.kind = NodeKind::Partial,
                                     .dtype = tensor.dtype(),
                                     .shape = partials,
                                     .operands = graph()[evaluated].operands,
                                     .attributes = attributes::Reduction{op},
                                     .strides = row_major_strides(partials)});
      stored_.push_back(placed.partials);
      Node& total = graph().nodes[node];
      total.kind = NodeKind::Reduce;
      total.operands = {placed.partials};
      total.attributes = attributes::Reduction{op, {0}};
    }
    placed_.emplace(&tensor, std::move(placed));
  }

  /// Whether nothing that the user asked for is lost if it is computed where it is used.
  bool is_plain(const PlacedTensor& placed) const {
    const TensorView& tensor = *placed.tensor;
    if (tensor.getMemoryType() != MemoryType::Local || is_reduction(tensor) || tensor.isCircularBuffered())
      return false;
    for (int64_t axis = placed.path.inlined_axes; axis < tensor.nDims(); ++axis) {
      if (placed.types[placed.path.depths[axis]] != ParallelType::Serial ||
          std::ranges::count(tensor.getLogicalDomain(), tensor.axis(axis)) == 0)
        return false;
    }
    return placed.path.inlined_axes < tensor.nDims() || tensors_.consumers(&tensor).size() <= 1;
  }

  /// Returns its kernel.
  int classify(Tensor tensor) {
    const PlacedTensor& placed = placed_.at(tensor);
    Role role{};
    for (Tensor producer : tensors_.producers(tensor)) {
      if (!producer->definition()) continue;
      const bool ends_kernel = placed_.at(producer).partials >= 0;
      role.kernel = std::max(role.kernel, roles_.at(producer).kernel + ends_kernel);
      if (!ends_kernel) role.scope = std::max(role.scope, roles_.at(producer).scope);
      if (!roles_.at(producer).is_stage) role.chain = std::max(role.chain, roles_.at(producer).chain + 1);
    }
    NVF_REQUIRE(
        role.chain <= kLongestChain,
        "{}: a schedule made by hand has at most {} ops in a row that are kept nowhere; put a tensor among them "
        "in shared or global memory",
        tensor->toString(), kLongestChain);
    role.is_stage = !is_plain(placed) || role.scope > placed.path.scope;
    if (role.is_stage) role.scope = placed.path.scope;
    roles_[tensor] = role;
    return role.kernel;
  }

  bool is_stored(Tensor tensor) const {
    return tensor->getMemoryType() == MemoryType::Global || placed_.at(tensor).partials >= 0;
  }

  /// What an earlier kernel kept to itself is computed again.
  void add_kernel(int kernel, const Target& target) {
    std::unordered_set<Tensor> is_read;
    std::vector<Tensor> stages;
    for (Tensor tensor : tree_.order | std::views::reverse) {
      const Role& role = roles_.at(tensor);
      if (is_empty(tensor) || !(is_stored(tensor) ? role.kernel == kernel : is_read.contains(tensor))) continue;
      is_read.insert(tensors_.producers(tensor).begin(), tensors_.producers(tensor).end());
      if (role.is_stage) stages.push_back(tensor);
    }
    std::ranges::reverse(stages);
    std::vector<bool> is_loaded = marks(stored_);
    std::vector<StageDraft> drafts;
    for (Tensor tensor : stages) {
      drafts.push_back({placed_.at(tensor), is_stored(tensor)});
      // What TMA stores is not in memory until the kernel ends, so its readers go on to the tile that it comes from.
      is_loaded[nodes_.at(tensor)] = tensor->copyType() != LoadStoreOpType::CpAsyncBulkTensorTile || !is_stored(tensor);
      if (is_stored(tensor)) stored_.push_back(nodes_.at(tensor));
    }
    if (!drafts.empty()) result_.steps.emplace_back(read_kernel(graph(), std::move(drafts), is_loaded, target));
    for (Tensor tensor : stages) {
      if (placed_.at(tensor).partials >= 0) result_.steps.emplace_back(nodes_.at(tensor));
    }
  }

  void leave_to_planner(NodeId id) {
    if (graph()[id].elements() == 0 || std::ranges::count(stored_, id) != 0) return;
    stored_.push_back(id);
    result_.steps.emplace_back(id);
  }

  /// In-place outputs go last, and from copies, so that every read sees the inputs as they were.
  void add_other_outputs() {
    for (Output& output : graph().outputs) {
      if (!output.node) continue;
      if (!output.destination) {
        leave_to_planner(*output.node);
      } else if (const NodeId value = graph()[*output.node].operands[0]; std::ranges::count(stored_, value) == 0) {
        const NodeId copy = add_copy(value);
        Node write = graph()[*output.node];
        write.operands = {copy};
        output.node = graph().add(std::move(write));
        leave_to_planner(copy);
      }
    }
    for (const Output& output : graph().outputs) {
      if (output.node && output.destination) leave_to_planner(*output.node);
    }
  }

  TensorGraph tensors_;
  LoopTree tree_;
  std::unordered_map<Tensor, NodeId> nodes_;
  ScheduledFusion result_;
  std::unordered_map<Tensor, PlacedTensor> placed_;
  std::unordered_map<Tensor, Role> roles_;
  std::vector<NodeId> stored_;
};

}  // namespace

ScheduledFusion read_schedule(const Fusion& fusion, std::span<const Argument> arguments, const Target& target) {
  for (const Expr* expr : fusion.exprs()) {
    NVF_REQUIRE(expr->kind() != OpKind::Scan && expr->kind() != OpKind::Scatter && expr->kind() != OpKind::Library,
                "{} cannot be scheduled by hand", expr->opName());
    NVF_REQUIRE(expr->kind() != OpKind::TileScales && expr->opName() != "block_amax",
                "block quantisation and its layouts of scales cannot be scheduled by hand");
  }
  for (const TensorView* tensor : fusion.allTvs()) {
    NVF_REQUIRE(!isPacked(*tensor) || tensor->getMemoryType() != MemoryType::Global,
                "{}: Float4 elements share bytes in global memory, so they cannot be scheduled by hand",
                tensor->toString());
    NVF_REQUIRE(std::ranges::none_of(tensor->getLoopDomain(), isOnStreams),
                "{} has a loop over streams, which execute runs, and a kernel that is scheduled by hand cannot",
                tensor->toString());
  }
  return ScheduleReader(fusion, bind_arguments(fusion, arguments, /*node_for_each_tensor=*/true)).read(target);
}

}  // namespace nvfuser
