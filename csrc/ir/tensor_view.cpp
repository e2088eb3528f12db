#include "ir/tensor_view.h"

#include <algorithm>
#include <utility>

#include "ir/fusion.h"
#include "ir/sharding.h"
#include "support/require.h"

namespace nvfuser {
namespace {

Contiguity uniform_contiguity(const Domain& domain, bool flag) {
  Contiguity flags;
  for (const IterDomain* id : domain) {
    flags.push_back(id->isBroadcast() || id->isReduction() ? std::nullopt : std::optional(flag));
  }
  return flags;
}

}  // namespace

std::string IterDomain::toString() const {
  const char letter = "irb?"[static_cast<size_t>(type_)];
  const std::string binding = parallel_type_ == ParallelType::Serial ? "" : fmt::format(":{}", parallel_type_);
  return fmt::format("{}{{{}}}{}", letter, extent_->toString(), binding);
}

void IterDomain::parallelize(ParallelType type) {
  fusion()->requireOwned("parallelize", this);
  parallel_type_ = type;
}

void IterDomain::relink(const IrCloner& cloner) {
  Val::relink(cloner);
  extent_ = cloner.clone(extent_);
}

TensorView::TensorView(Domain logical, DataType dtype, Domain root)
    : Val(dtype),
      root_(std::move(root)),
      logical_(std::move(logical)),
      loop_(logical_),
      contiguity_(uniform_contiguity(logical_, true)) {}

void TensorView::setAllocationDomain(Domain allocation, Contiguity contiguity) {
  fusion()->requireOwned("setAllocationDomain", this);
  for (const IterDomain* id : allocation) fusion()->requireOwned("setAllocationDomain", id);
  NVF_REQUIRE(derivesFrom(logical_, allocation), "the allocation domain of {} must hold each of its logical axes once",
              toString());
  NVF_REQUIRE(getMemoryType() != MemoryType::Global || std::ranges::is_permutation(allocation, logical_) ||
                  std::ranges::any_of(allocation, isOnMesh) || std::ranges::any_of(allocation, isOnStreams),
              "{} is in global memory, so its allocation domain may only reorder its logical axes", toString());
  NVF_REQUIRE(contiguity.size() == allocation.size(), "expected {} contiguity flags for {}, but got {}",
              allocation.size(), toString(), contiguity.size());
  allocation_ = std::move(allocation);
  contiguity_ = std::move(contiguity);
}

void TensorView::setAllocationDomain(const Domain& allocation, bool contiguity) {
  for (const IterDomain* id : allocation) fusion()->requireOwned("setAllocationDomain", id);
  setAllocationDomain(allocation, uniform_contiguity(allocation, contiguity));
}

MemoryType TensorView::getMemoryType() const {
  const bool is_result = std::ranges::count(fusion()->outputs(), this) != 0 ||
                         std::ranges::count(fusion()->updates(), this, &Fusion::Update::value) != 0;
  return is_result || isFusionInput() ? MemoryType::Global : memory_type_;
}

void TensorView::setMemoryType(MemoryType type) {
  fusion()->requireOwned("setMemoryType", this);
  NVF_REQUIRE(type <= MemoryType::Global, "setMemoryType: tensor memory and symmetric memory are not available");
  const MemoryType before = std::exchange(memory_type_, type);
  if (getMemoryType() == type) return;
  memory_type_ = before;
  fail("setMemoryType: {} is an input or an output, so it stays in global memory; set the type of a cache of it",
       toString());
}

Domain TensorView::dims() const {
  Domain kept = logical_;
  std::erase_if(kept, [](const IterDomain* id) { return id->isReduction(); });
  return kept;
}

int64_t TensorView::rank() const {
  return std::ranges::count_if(logical_, [](const IterDomain* id) { return !id->isReduction(); });
}

std::vector<int64_t> TensorView::memoryOrder() const {
  const Domain kept = dims();
  std::vector<int64_t> order;
  for (const IterDomain* id : std::ranges::is_permutation(allocation_, logical_) ? allocation_ : logical_) {
    if (!id->isReduction()) order.push_back(std::ranges::find(kept, id) - kept.begin());
  }
  return order;
}

Contiguity TensorView::memoryContiguity() const {
  const Domain& allocation = getMaybeAllocationDomain();
  if (!std::ranges::is_permutation(allocation, logical_)) return uniform_contiguity(dims(), true);
  Contiguity flags;
  for (size_t place = 0; place < allocation.size(); ++place) {
    if (!allocation[place]->isReduction()) flags.push_back(contiguity_[place]);
  }
  return flags;
}

void TensorView::setCpuScalar(bool is_cpu_scalar) {
  fusion()->requireOwned("setCpuScalar", this);
  NVF_REQUIRE(!is_cpu_scalar || logical_.empty(), "is_cpu is for tensors of rank 0, but this one has rank {}", rank());
  is_cpu_scalar_ = is_cpu_scalar;
}

IterDomain* TensorView::axis(int64_t position) const { return loop_[wrapAxis("axis", position, nDims())]; }

std::string TensorView::toString() const {
  std::vector<std::string> axes;
  axes.reserve(loop_.size());
  for (const IterDomain* id : loop_) axes.push_back(id->toString());
  return fmt::format("T{}_{}[{}]", name(), dtype(), fmt::join(axes, ", "));
}

void TensorView::relink(const IrCloner& cloner) {
  Val::relink(cloner);
  for (Domain* domain : {&root_, &logical_, &loop_, &allocation_}) *domain = cloner.clone(*domain);
}

std::vector<Expr*> transformsBetween(const Domain& from, const Domain& to) {
  return exprsBetween({from.begin(), from.end()}, {to.begin(), to.end()});
}

int64_t wrapAxis(std::string_view op, int64_t axis, int64_t rank) {
  NVF_REQUIRE(-rank <= axis && axis < rank, "{}: axis {} is out of range for a tensor of rank {}", op, axis, rank);
  return axis < 0 ? axis + rank : axis;
}

}  // namespace nvfuser
