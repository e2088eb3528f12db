#pragma once

#include <unordered_map>

#include "ir/circular_buffer.h"
#include "ir/nodes.h"

namespace nvfuser {

/// One axis of a tensor or of its loop nest.
class IterDomain final : public Val {
 public:
  /// A broadcast axis whose `extent` is not the literal 1 is expanded: it repeats one element.
  IterDomain(Val* extent, IterType type) : Val(DataType::Int), extent_(extent), type_(type) {}

  Val* extent() const { return extent_; }
  IterType getIterType() const { return type_; }
  bool isReduction() const { return type_ == IterType::Reduction; }
  bool isBroadcast() const { return type_ == IterType::Broadcast; }
  bool isExpanded() const { return isBroadcast() && extent_->constantInt() != 1; }
  ParallelType getParallelType() const { return parallel_type_; }
  void parallelize(ParallelType type);
  std::string toString() const override;

 private:
  std::unique_ptr<Statement> shallowCopy() const override { return std::make_unique<IterDomain>(*this); }
  void relink(const IrCloner& cloner) override;

  Val* extent_;
  IterType type_;
  ParallelType parallel_type_ = ParallelType::Serial;
};

using Domain = std::vector<IterDomain*>;
/// One entry for each axis of an allocation domain; none for broadcast and reduction axes.
using Contiguity = std::vector<std::optional<bool>>;

/// A tensor, seen through four domains that Split, Merge and Swizzle expressions connect:
///   root        the axes of its operand, if it is the result of a reshape, permute, slice, pad or rFactor
///   logical     the axes that it has, and those that it reduced
///   loop        its loop nest, which only a user's schedule changes
///   allocation  its axes in memory order, outermost first
class TensorView final : public Val {
 public:
  TensorView(Domain logical, DataType dtype, Domain root = {});

  bool hasRoot() const { return !root_.empty(); }
  const Domain& getRootDomain() const { return root_; }
  const Domain& getMaybeRootDomain() const { return hasRoot() ? root_ : logical_; }
  const Domain& getLogicalDomain() const { return logical_; }
  const Domain& getLoopDomain() const { return loop_; }
  bool hasAllocation() const { return !allocation_.empty(); }
  const Domain& getMaybeAllocationDomain() const { return hasAllocation() ? allocation_ : logical_; }
  const Contiguity& getContiguity() const { return contiguity_; }
  /// For a tensor in global memory, `allocation` is a permutation of the logical domain. For one in shared memory, it
  /// may also be any loop domain that the tensor has had.
  void setAllocationDomain(Domain allocation, Contiguity contiguity);
  void setAllocationDomain(const Domain& allocation, bool contiguity);

  /// The logical domain without its reductions: the axes that consumers see.
  Domain dims() const;
  int64_t rank() const;
  /// Positions in dims(), in memory order, outermost first. A transformed allocation domain leaves them in order.
  std::vector<int64_t> memoryOrder() const;
  /// There is one entry for each of memoryOrder().
  Contiguity memoryContiguity() const;

  /// A rank-0 input that lives on the host and is passed to kernels by value.
  bool isCpuScalar() const { return is_cpu_scalar_; }
  void setCpuScalar(bool is_cpu_scalar);

  int64_t nDims() const { return static_cast<int64_t>(loop_.size()); }
  IterDomain* axis(int64_t position) const;
  TensorView* split(int64_t axis, int64_t factor, bool inner_split = true);
  TensorView* merge(int64_t axis_o, int64_t axis_i);
  TensorView* merge(int64_t axis) { return merge(axis, axis + 1); }
  TensorView* reorder(const std::unordered_map<int64_t, int64_t>& old2new);
  /// Moves the reduction of these loop axes into a new producer, which it returns.
  TensorView* rFactor(const std::vector<int64_t>& axes);
  /// Visits loop axis y in an order that depends on axis x. In shared memory, it is stored in that order too.
  TensorView* swizzle(SwizzleType type, int64_t x, int64_t y);
  /// `loop` must be what some transforms have made of the logical domain.
  void setLoopDomain(Domain loop);

  /// Returns a copy of this for its consumers to read, or for those of them in `cached_uses`.
  TensorView* cacheAfter(LoadStoreOpType op_type = LoadStoreOpType::Set, CacheOp cache_op = CacheOp::Unspecified,
                         bool propagate_allocation_domain = true, const std::vector<Expr*>& cached_uses = {});
  /// Returns a tensor that takes over the definition and the loops of this, which becomes a copy of it.
  TensorView* cacheBefore(LoadStoreOpType op_type = LoadStoreOpType::Set);
  /// Returns a copy that takes the place of this among the outputs.
  TensorView* cacheFork();
  /// How it is filled, if it is a copy of another tensor.
  std::optional<LoadStoreOpType> copyType() const;

  /// Inputs and outputs are always Global.
  MemoryType getMemoryType() const;
  void setMemoryType(MemoryType type);

  /// How many of its outer loops it shares with its consumers.
  int64_t getComputeAtPosition() const { return compute_at_; }
  /// Shares the first `pos` loops, where -1 is all of them; with `best_effort`, as many of those as can be.
  /// It never lowers the position.
  void inlineAt(int64_t pos, bool best_effort = false);
  /// Gives this and the tensors up to `consumer` the first `position` loops of `consumer`, and inlines them there.
  TensorView* computeAt(TensorView* consumer, int64_t position);

  /// Gives an inlined cache a ring of buffers, which is filled `prefetch_distance` trips ahead of its readers. A
  /// negative distance has the number of stages added.
  void circularBuffer(int64_t number_of_stages, int64_t prefetch_distance = -1, CircularBufferType type = Pipelined());
  bool isCircularBuffered() const { return circular_buffer_.isEnable(); }
  const CircularBufferOptions& circularBufferOptions() const { return circular_buffer_; }

  std::string toString() const override;

 private:
  friend class Inliner;
  std::unique_ptr<Statement> shallowCopy() const override { return std::make_unique<TensorView>(*this); }
  void relink(const IrCloner& cloner) override;
  /// The loop axis that `op` is about to replace.
  IterDomain* transformable(std::string_view op, int64_t position) const;
  /// Takes the axes that consumers of `model` see, in its memory order, and perhaps its loops over them.
  void shapeLike(const TensorView& model, bool with_loops);
  TensorView* defineCopy(bool with_loops, LoadStoreOpType op_type);

  Domain root_;
  Domain logical_;
  Domain loop_;
  Domain allocation_;
  Contiguity contiguity_;
  int64_t compute_at_ = 0;
  CircularBufferOptions circular_buffer_;
  MemoryType memory_type_ = MemoryType::Local;
  bool is_cpu_scalar_ = false;
};

/// The transforms that lead from `from` to `to`, in order.
std::vector<Expr*> transformsBetween(const Domain& from, const Domain& to);
/// Whether transforms make exactly the axes `to` of the axes `from`.
bool derivesFrom(const Domain& from, const Domain& to);
/// Applies a transform like `model` to other axes, and returns the axes that it makes.
Domain repeatTransform(const Expr& model, const Domain& inputs);

/// The axis at which its circular buffer starts. Refuses a tensor that has no such loop.
int64_t circularBufferAxis(const TensorView& tensor);

/// Counts a negative axis from the end, and refuses one out of range in the name of `op`.
int64_t wrapAxis(std::string_view op, int64_t axis, int64_t rank);

}  // namespace nvfuser
