#include "ops/tensor_view_builder.h"

#include <algorithm>
#include <limits>

#include "ops/building.h"

namespace nvfuser {
namespace {

/// Doubles the innermost axis that is not expanded, whose declared size counts pairs.
void unpack_innermost(Domain& axes, Domain& allocation, Contiguity& flags) {
  for (size_t position = allocation.size(); position-- > 0;) {
    IterDomain*& id = allocation[position];
    const std::optional<int64_t> pairs = id->extent()->constantInt();
    if (pairs != 1 && (id->isBroadcast() || !flags[position])) continue;
    NVF_REQUIRE(pairs.value_or(0) <= std::numeric_limits<int64_t>::max() / 2, "define_tensor: size {} is too large",
                *pairs);
    IterDomain*& in_logical = *std::ranges::find(axes, id);
    id = in_logical = IrBuilder::create<IterDomain>(pairs ? literal(2 * *pairs) : id->extent(), IterType::Iteration);
    if (pairs == 1) flags[position] = true;
    return;
  }
  fail("define_tensor: a tensor of Float4_e2m1fn_x2 needs an axis that is not expanded, to hold its pairs");
}

}  // namespace

Domain inMemoryOrder(std::string_view op, const Domain& axes, const std::vector<int64_t>& stride_order) {
  if (stride_order.empty()) return axes;
  const int64_t rank = std::ssize(axes);
  NVF_REQUIRE(stride_order.size() == axes.size(), "{}: expected a stride_order of {} entries, but got {}", op, rank,
              stride_order);
  Domain sorted(rank, nullptr);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t place = stride_order[axis] + (stride_order[axis] < 0 ? rank : 0);
    NVF_REQUIRE(0 <= place && place < rank && !sorted[rank - 1 - place],
                "{}: stride_order must hold each of 0 to {} once, but got {}", op, rank - 1, stride_order);
    sorted[rank - 1 - place] = axes[axis];
  }
  return sorted;
}

TensorView* TensorViewBuilder::build() const {
  constexpr std::string_view op = "define_tensor";
  NVF_REQUIRE(rank_.value_or(0) <= kMaxRank, "ndims: expected 0 to {}, but got {}", kMaxRank,
              static_cast<int64_t>(*rank_));
  const std::vector<int64_t> sizes = shape_.value_or(std::vector<int64_t>(rank_.value_or(0), -1));
  NVF_REQUIRE(sizes.size() <= kMaxRank, "{}: tensors have at most {} axes, but got {}", op, kMaxRank, sizes.size());
  NVF_REQUIRE(rank_.value_or(sizes.size()) == sizes.size(), "{}: ndims is {}, but the shape is {}", op, *rank_, sizes);
  NVF_REQUIRE(expanded_.empty() || expanded_.size() == sizes.size(),
              "{}: expected {} expanded flags, one for each axis, but got {}", op, sizes.size(), expanded_.size());
  Domain axes;
  for (const int64_t size : sizes) {
    NVF_REQUIRE(size >= -1, "{}: expected sizes of -1 or more, but got {}", op, sizes);
    const bool is_broadcast = size == 1 || (!expanded_.empty() && expanded_[axes.size()]);
    axes.push_back(IrBuilder::create<IterDomain>(size == -1 ? unknown_extent() : literal(size),
                                                 is_broadcast ? IterType::Broadcast : IterType::Iteration));
  }
  Domain allocation = inMemoryOrder(op, axes, stride_order_);

  const auto* listed = std::get_if<Contiguity>(&contiguity_);
  Contiguity flags = listed ? *listed : Contiguity(axes.size(), std::get<bool>(contiguity_));
  NVF_REQUIRE(flags.size() == axes.size(), "{}: expected {} contiguity flags, one for each axis, but got {}", op,
              axes.size(), flags.size());
  if (dtype_ == DataType::Float4_e2m1fn_x2) unpack_innermost(axes, allocation, flags);
  for (size_t position = 0; position < flags.size(); ++position) {
    IterDomain*& id = allocation[position];
    if (id->isBroadcast()) {
      flags[position] = std::nullopt;
    } else if (!flags[position]) {
      IterDomain*& in_logical = *std::ranges::find(axes, id);
      id = in_logical = IrBuilder::create<IterDomain>(id->extent(), IterType::Broadcast);
    }
  }
  auto* tensor = IrBuilder::create<TensorView>(axes, dtype_);
  tensor->setAllocationDomain(allocation, flags);
  return tensor;
}

}  // namespace nvfuser
