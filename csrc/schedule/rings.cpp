// Circular buffers, and the warps that fill them.

#include "schedule/kernel_reader.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using enum ParallelType;

constexpr int64_t kMostHeld = 1024;
constexpr int64_t kMostTrips = int64_t{1} << 48;

Ring ring_of(const Schedule& schedule, const Stage& stage, const TensorView& tensor) {
  const CircularBufferOptions& options = tensor.circularBufferOptions();
  Ring ring{.slots = std::max<int64_t>(options.stage, 1),
            .distance = options.prefetch,
            .is_specialized = std::holds_alternative<WarpSpecialized>(options.type),
            .depth = stage.scope};
  for (size_t depth = 0; depth < stage.scope; ++depth) {
    const ScheduledLoop& loop = schedule.loops[stage.loops[depth]];
    if (!loop.has_trips()) continue;
    NVF_REQUIRE(ring.trips.value <= kMostTrips / loop.extent.value, "{}: the loops around it have too many trips",
                tensor.toString());
    ring.depth = std::min(ring.depth, depth);
    ring.trip = ring.trip * loop.extent + loop.position;
    ring.trips = ring.trips * loop.extent;
  }
  return ring;
}

/// A slot is filled some trips early, so all that goes into it must be there before the first trip.
void check_sources(const Schedule& schedule, std::span<const StageDraft> drafts, size_t number) {
  const Stage& stage = schedule.stages[number];
  for (const auto& [value, read] : stage.reads) {
    NVF_REQUIRE(common_loops_of(stage, schedule.stages[read.stage]) <= stage.ring->depth,
                "{}: its circular buffer is filled ahead, so its producer {} may not be inlined in that loop",
                drafts[number].placed.tensor->toString(), drafts[read.stage].placed.tensor->toString());
  }
}

void add_slots(Schedule& schedule, size_t number, const TensorView& tensor) {
  Stage& stage = schedule.stages[number];
  Storage& storage = stage.storages[0];
  const int64_t pitch =
      round_up(storage.elements, std::max<int64_t>(storage.alignment / dataTypeSize(tensor.dtype()), 1));
  storage.elements = pitch * stage.ring->slots;
  NVF_REQUIRE(storage.place != Storage::Place::Registers || storage.elements <= kMostHeld,
              "{}: its circular buffer makes each thread hold over {} elements", tensor.toString(), kMostHeld);
  stage.ring->slot = Index::counter(fmt::format("slot{}", number), stage.ring->slots);
  const Index first = stage.ring->slot * pitch;
  storage.offset += first;
  if (stage.tile) stage.tile->offset += first;
  for (Stage& reader : schedule.stages) {
    for (auto& [value, read] : reader.reads) {
      if (read.stage != number) continue;
      read.offset += first;
      if (reader.tile) reader.tile->offset += first;
    }
  }
}

/// A warpgroup that asks for more registers than the others give up would wait for ever.
void share_registers(Loaders& loaders, int64_t threads, const std::string& name, const Target& target) {
  const auto [loading, computing] = *loaders.registers;
  const int64_t all = threads + Loaders::kThreads;
  loaders.registers_at_launch = std::min<int64_t>(target.registers_per_sm / all / 8 * 8, 256);
  NVF_REQUIRE(loading <= loaders.registers_at_launch && loaders.registers_at_launch <= computing,
              "{}: each of the {} threads of a block starts with {} registers, which must lie between the two of "
              "num_registers, {} and {}",
              name, all, loaders.registers_at_launch, loading, computing);
  NVF_REQUIRE(Loaders::kThreads * loading + threads * computing <= all * loaders.registers_at_launch,
              "{}: num_registers asks for {} x {} + {} x {} registers, but the block has {} x {}", name,
              Loaders::kThreads, loading, threads, computing, all, loaders.registers_at_launch);
}

void add_loaders(Schedule& schedule, const PlacedTensor& placed, const Stage& stage, const Target& target) {
  const std::string name = placed.tensor->toString();
  const auto& asked = std::get<WarpSpecialized>(placed.tensor->circularBufferOptions().type);
  NVF_REQUIRE(stage.tile, "{}: specialised warps only issue TMA loads; make it with LoadStoreOpType.tma", name);
  for (const size_t depth : placed.path.depths) {
    NVF_REQUIRE(placed.types[depth] != asked.on, "{} is bound to {}, along which the warps that load it are added",
                placed.named(depth), asked.on);
  }
  if (schedule.loaders) {
    NVF_REQUIRE(schedule.loaders->along == asked.on && schedule.loaders->registers == asked.num_registers,
                "{}: all the warp-specialised tensors of a kernel need the same parallel type and num_registers", name);
    return;
  }
  const int64_t threads = schedule.threads();
  const int64_t others = threads / schedule.extent(asked.on);
  const auto require = [&](bool holds, std::string_view rule) {
    NVF_REQUIRE(holds, "{}: warp specialisation adds {} threads along {} to a block of {} x {} x {}, so {}", name,
                Loaders::kThreads, asked.on, schedule.extent(TIDx), schedule.extent(TIDy), schedule.extent(TIDz), rule);
  };
  require(Loaders::kThreads % others == 0, "the product of the other two sizes must divide 128");
  require(threads % Loaders::kThreads == 0, "that must have a multiple of 128 threads");
  require(threads + Loaders::kThreads <= target.threads_per_block, "it has more threads than the GPU allows");
  schedule.loaders = {asked.on, asked.num_registers};
  if (asked.num_registers) share_registers(*schedule.loaders, threads, name, target);
}

void check_equal_options(std::span<const StageDraft> drafts) {
  std::map<LoopId, const TensorView*> first_on;
  for (const StageDraft& draft : drafts) {
    const TensorView& tensor = *draft.placed.tensor;
    if (!tensor.isCircularBuffered()) continue;
    const LoopPath& path = draft.placed.path;
    const TensorView& first =
        *first_on.emplace(path.loops[path.depths[circularBufferAxis(tensor)]], &tensor).first->second;
    NVF_REQUIRE(first.circularBufferOptions() == tensor.circularBufferOptions(),
                "{}: its circular buffer is on the same loop as that of {}, so the two need equal arguments",
                tensor.toString(), first.toString());
  }
}

}  // namespace

void read_rings(Schedule& schedule, std::span<const StageDraft> drafts, const Target& target) {
  check_equal_options(drafts);
  for (size_t number = 0; number < drafts.size(); ++number) {
    const TensorView& tensor = *drafts[number].placed.tensor;
    Stage& stage = schedule.stages[number];
    if (!tensor.isCircularBuffered() && !stage.is_tile_load()) continue;
    NVF_REQUIRE(tensor.getMemoryType() != MemoryType::Global,
                "{}: a circular buffer is in shared or local memory, but this tensor is global", tensor.toString());
    const Ring ring = ring_of(schedule, stage, tensor);
    if (ring.is_specialized) add_loaders(schedule, drafts[number].placed, stage, target);
    if (!stage.tile && ring.trips == 1) continue;
    stage.ring = ring;
    check_sources(schedule, drafts, number);
    if (ring.slots > 1) add_slots(schedule, number, tensor);
  }
}

}  // namespace nvfuser
