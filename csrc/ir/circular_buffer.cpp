// The members of TensorView that give it a ring of buffers.

#include <algorithm>

#include "ir/fusion.h"
#include "ir/tensor_view.h"
#include "support/require.h"

namespace nvfuser {
namespace {

void check_specialization(const std::string& name, const WarpSpecialized& roles) {
  NVF_REQUIRE(isParallelTypeThreadDim(roles.on),
              "{}: the warps that load it extend TIDx, TIDy or TIDz (block_x, block_y or block_z), but got {}", name,
              roles.on);
  if (!roles.num_registers) return;
  const auto [loading, computing] = *roles.num_registers;
  for (const int64_t count : {loading, computing}) {
    NVF_REQUIRE(24 <= count && count <= 256 && count % 8 == 0,
                "{}: num_registers must be multiples of 8 from 24 to 256, but got {}", name, count);
  }
  NVF_REQUIRE(loading <= computing,
              "{}: num_registers gives the threads that load {} and those that compute {}; the first may not be larger",
              name, loading, computing);
}

}  // namespace

int64_t circularBufferAxis(const TensorView& tensor) {
  const std::string name = tensor.toString();
  NVF_REQUIRE(tensor.getComputeAtPosition() > 0,
              "{}: a circular buffer holds the trips of an inlined loop, so it must first be inlined", name);
  const auto has_trips = [](const IterDomain* id) {
    return !id->isBroadcast() && !isParallelTypeThread(id->getParallelType());
  };
  const Domain& loops = tensor.getLoopDomain();
  const int64_t axis = std::ranges::find_if(loops, has_trips) - loops.begin();
  NVF_REQUIRE(axis < tensor.getComputeAtPosition(),
              "{}: a circular buffer needs a serial loop, but its {} inlined axes are block, thread or broadcast axes",
              name, tensor.getComputeAtPosition());
  NVF_REQUIRE(loops[axis]->getParallelType() != ParallelType::Unroll,
              "{}: axis {} is the loop of its circular buffer, so it may not be unrolled", name, axis);
  return axis;
}

void TensorView::circularBuffer(int64_t number_of_stages, int64_t prefetch_distance, CircularBufferType type) {
  fusion()->requireOwned("circularBuffer", this);
  constexpr int64_t kMostStages = 1024;
  NVF_REQUIRE(2 <= number_of_stages && number_of_stages <= kMostStages,
              "{}: a circular buffer has from 2 to {} stages, but got {}", toString(), kMostStages, number_of_stages);
  NVF_REQUIRE(-number_of_stages <= prefetch_distance && prefetch_distance < number_of_stages,
              "{}: with {} stages the prefetch distance is from {} to {}, but got {}", toString(), number_of_stages,
              -number_of_stages, number_of_stages - 1, prefetch_distance);
  if (const auto* roles = std::get_if<WarpSpecialized>(&type)) check_specialization(toString(), *roles);
  NVF_REQUIRE(copyType(), "{}: only a cache can have a circular buffer; make one with cacheAfter", toString());
  circularBufferAxis(*this);
  circular_buffer_ = {type, number_of_stages, prefetch_distance + (prefetch_distance < 0 ? number_of_stages : 0)};
}

}  // namespace nvfuser
