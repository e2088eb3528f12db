#include "plan/product_plan.h"

#include <algorithm>
#include <bit>
#include <set>

#include "plan/named_candidate.h"
#include "plan/settled.h"
#include "support/counted.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// There is room for the reductions of a prologue, whatever they are.
int64_t shared_bytes_of(const ProductTiling& tiling) {
  return tiling.staged_bytes() + tiling.depth_group().shared_bytes(sizeof(float)) + 2 * fitted::kExchangeBytes;
}

int64_t weight_bytes(const ProductShape& shape) {
  return shape.features * shape.sums * (shape.depth / shape.width) * shape.lane_bytes;
}

bool converts_weights(const ProductShape& shape) { return shape.width > ProductWork::kInputWidth; }

/// The warps that one kernel has on an SM. Converting weights takes the most, so that some load while others convert.
int64_t warps_on_sm(const ProductTiling& tiling, const Constraints& constraints) {
  if (tiling.shares_sm || constraints.least_registers > fitted::kManyRegisters) return fitted::kProductWarps / 2;
  const bool is_light = tiling.shape.accumulators() <= fitted::kFewAccumulators / 2 && !constraints.least_registers;
  return fitted::kProductWarps * (converts_weights(tiling.shape) && is_light ? 2 : 1);
}

/// The expected time, as the bytes that one SM would get in it at its share of the bandwidth of memory.
int64_t cost_of(const ProductTiling& tiling, const Target& target) {
  const ProductShape& shape = tiling.shape;
  const int64_t blocks = tiling.blocks() * tiling.cluster;
  const int64_t tile_bytes = tiling.tile() * shape.sums * (tiling.share() / shape.width) * shape.lane_bytes;
  const int64_t busiest = ceil_div(blocks, target.sm_count) * tiling.tiles_in_block * tile_bytes;
  // One SM can take about a sixth more than its share unless it has to convert, and twice its share from L2.
  const int64_t streaming =
      std::max({weight_bytes(shape) / target.sm_count, converts_weights(shape) ? busiest : busiest * 85 / 100,
                tiling.steps_in_block() * fitted::kRoundTripBytes});
  const int64_t most_warps = warps_on_sm(tiling, {});
  const int64_t percent =
      100 + fitted::kScatteredPercent * std::bit_width(static_cast<uint64_t>(tiling.feature_warps - 1) / 2) +
      fitted::kSmallBlockPercent * (most_warps - tiling.warps()) / most_warps +
      (tiling.shares_sm ? fitted::kSharingPercent : 0) +
      (tiling.staged_bytes() > fitted::kLargeStagedInput ? fitted::kLargeInputPercent : 0);
  const int64_t exchanges =
      tiling.depth_warps > 1 ? tiling.tiles_in_block * ceil_div(tiling.warps(), fitted::kProductWarps) : 0;
  return streaming * percent / 100 + exchanges * fitted::kTileExchangeBytes +
         tiling.staged_bytes() * std::max(blocks, target.sm_count / 2) / target.sm_count / 2 +
         (tiling.cluster > 1 ? tiling.cluster * fitted::kRoundTripBytes : 0) -
         (tiling.shares_sm ? fitted::kBoundaryBytes : 0);
}

/// A deeper step pays where a kernel has the SM's registers to itself and little to compute, or where it covers a norm.
int64_t choose_runs(const ProductTiling& tiling, const Constraints& constraints) {
  const ProductShape& shape = tiling.shape;
  const int64_t needed = ceil_pow2(ceil_div(tiling.share(), tiling.depth_warps * shape.run()));
  const int64_t in_flight =
      fitted::kWeightBytesInFlight / kWarp / std::max(warps_on_sm(tiling, constraints), fitted::kProductWarps);
  const int64_t usual = floor_pow2(in_flight / (shape.weight_fragments() * shape.lane_bytes));
  const bool is_light = tiling.cluster > 1 || shape.accumulators() <= fitted::kFewAccumulators / 2;
  const bool is_deep = tiling.shares_sm ? shape.has_norm || needed == 2 * usual : is_light && !converts_weights(shape);
  return std::clamp<int64_t>(constraints.least_registers ? usual / 2 : is_deep ? 2 * usual : usual, 1, needed);
}

/// Makes the other choices, given how warps and blocks are arranged. Returns whether the result can run.
bool complete(ProductTiling& tiling, const Target& target, const Constraints& constraints) {
  const ProductShape& shape = tiling.shape;
  tiling.runs = choose_runs(tiling, constraints);
  tiling.uses_dependent_launch = target.has_dependent_launch();
  tiling.loads_early = tiling.uses_dependent_launch;
  tiling.reloads_each_run = !converts_weights(shape);
  tiling.preloads_epilogue = !constraints.least_registers && shape.epilogue_loads > 0 &&
                             shape.epilogues() * shape.epilogue_loads <= fitted::kMostPreloads;
  const int64_t sharers = tiling.shares_sm ? 2 : 1;
  for (int64_t blocks = warps_on_sm(tiling, constraints) / tiling.warps(); blocks > 0; --blocks) {
    tiling.blocks_per_sm = blocks * sharers;
    // Large clusters leave some SMs of each GPC unused.
    const int64_t room = blocks * target.sm_count * (tiling.cluster > 2 ? 9 : 10) / 10 / tiling.cluster;
    tiling.tiles_in_block = ceil_div(ceil_div(shape.features, tiling.tile()), std::max<int64_t>(room, 1));
    if (shared_bytes_of(tiling) > target.shared_bytes_for_each(tiling.blocks_per_sm)) continue;
    // Half of the warps could not hide conversions, many sums, or a large input ahead of a long stream.
    const bool is_light = !converts_weights(shape) && shape.accumulators() <= fitted::kFewAccumulators &&
                          (tiling.staged_bytes() <= fitted::kMostSharedInput || tiling.steps_in_block() <= 2);
    return !tiling.shares_sm || (is_light && tiling.cluster == 1 && tiling.uses_dependent_launch);
  }
  return false;
}

/// The bytes that a dataflow loads ahead of their use, in whole vectors. What is left is a scale or the like, which is
/// mostly found in the cache.
int64_t vector_bytes(const Dataflow& flow) {
  int64_t bytes = 0;
  for (const Flow& value : flow.values)
    bytes += value.kind == FlowKind::Load && value.gathered.empty() ? dataTypeSize(value.dtype) : 0;
  return std::max<int64_t>(bytes / Node::kVectorBytes, 1) * Node::kVectorBytes;
}

std::vector<NodeId> settled_weights(const Graph& graph, const Partition& parts, const Segment& segment,
                                    const ProductWork& work) {
  std::set<NodeId> tensors;
  for (const Dataflow& weight : work.weights) {
    for (const Flow& value : weight.values) {
      if (value.kind == FlowKind::Load) tensors.insert(value.node);
    }
  }
  const auto may_load = [&](NodeId id) { return is_settled(graph, parts, segment, id); };
  return std::ranges::all_of(tensors, may_load) ? std::vector(tensors.begin(), tensors.end()) : std::vector<NodeId>();
}

ProductShape shape_of(const ProductWork& work) {
  ProductShape shape{work, std::ssize(work.sums), work.width};
  for (const Dataflow& weight : work.weights) shape.lane_bytes = std::max(shape.lane_bytes, vector_bytes(weight));
  shape.epilogue_loads = std::ranges::count(work.epilogue.values, FlowKind::Load, &Flow::kind) - shape.sums;
  shape.has_norm = !work.reductions.empty();
  return shape;
}

}  // namespace

std::string ProductChoices::to_string() const {
  return fmt::format(
      "ProductChoices(feature_warps={}, depth_warps={}, cluster={}, runs={}, tiles_in_block={}, blocks_per_sm={}, "
      "loads_early={}, reloads_each_run={}, shares_sm={}, preloads_epilogue={})",
      feature_warps, depth_warps, cluster, runs, tiles_in_block, blocks_per_sm, loads_early, reloads_each_run,
      shares_sm, preloads_epilogue);
}

std::string ProductChoices::name() const {
  return fmt::format("feature_warps={}, depth_warps={}, cluster={}, shares_sm={}", feature_warps, depth_warps, cluster,
                     shares_sm);
}

ReductionGroup ProductTiling::depth_group() const {
  return {.stride = kWarp,
          .size = depth_warps,
          .block_threads = threads(),
          .accumulators = shape.accumulators(),
          .split = cluster > 1 ? Split::Cluster : Split::Block,
          .blocks_per_row = cluster,
          .is_in_loop = tiles_in_block > 1};
}

ReductionGroup ProductTiling::input_group() const {
  const int64_t row_warps = std::gcd(warps(), floor_pow2(std::max<int64_t>(warps() / ceil_pow2(shape.rows), 1)));
  return {.stride = 1, .size = kWarp * row_warps, .block_threads = threads(), .accumulators = 1};
}

std::vector<ProductChoices> product_candidates(ProductShape shape, const Target& target,
                                               const Constraints& constraints) {
  // Siblings plan as if each had the features of them all, so that they agree.
  if (constraints.bundle) shape.features = constraints.bundle->elements / (shape.rows * shape.depth * shape.sums);
  std::vector<std::pair<int64_t, ProductChoices>> found;
  const int64_t most_warps = std::min(warps_on_sm({{}, shape}, constraints), target.threads_per_block / kWarp);
  const int64_t runs = ceil_div(shape.depth, shape.run());
  for (int64_t cluster = 1; cluster <= std::min(target.cluster_size, runs); cluster *= 2) {
    for (int64_t depth_warps = floor_pow2(std::min(most_warps, ceil_pow2(ceil_div(runs, cluster)))); depth_warps > 0;
         depth_warps /= 2) {
      for (int64_t feature_warps = 1; feature_warps * depth_warps <= most_warps; ++feature_warps) {
        ProductTiling tiling{{feature_warps, depth_warps, cluster}, shape};
        for (const bool shares_sm : {false, true}) {
          tiling.shares_sm = shares_sm;
          if (complete(tiling, target, constraints)) found.emplace_back(cost_of(tiling, target), tiling);
        }
        if (tiling.tile() >= shape.features) break;
      }
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<int64_t, ProductChoices>::first);
  std::vector<ProductChoices> candidates;
  candidates.reserve(found.size());
  for (const auto& entry : found) candidates.push_back(entry.second);
  return candidates;
}

int64_t input_unroll(const Dataflow& flow) {
  return std::max<int64_t>(fitted::kInputBytesInFlight / vector_bytes(flow), 1);
}

std::string_view why_library_product(const ProductSizes& sizes, const Target& target, MatmulPolicy policy) {
  if (policy == MatmulPolicy::Never) return kMeasuredSlower;
  if (!target.has_16_bit_mma()) return "this GPU has no tensor cores for bfloat16";
  if (sizes.rows > fitted::kMostProductRows) return "it has so many rows that the library is quicker";
  if (sizes.depth % ProductWork::kInputWidth != 0) return "its summed axis is not a whole number of vectors";
  // The input must fit whatever the epilogue and the weights turn out to be.
  const ProductShape largest{sizes, fitted::kMostSums - 1, fitted::kMostWeightsInLane};
  if (product_candidates(largest, target).empty()) return "its input does not fit in shared memory";
  if (policy == MatmulPolicy::WherePossible) return {};
  const ProductShape plain{sizes};
  if (!sizes.computes_weight && weight_bytes(plain) > fitted::kMostProductBytes)
    return "its weight is so large that the library's quicker stream outweighs what fusing saves";
  if (!sizes.computes_weight && sizes.rows > fitted::kFewProductRows &&
      weight_bytes(plain) > fitted::kSmallProductBytes)
    return "it has so many rows that the library is quicker";
  const int64_t cost = cost_of({product_candidates(plain, target).at(0), plain}, target);
  const int64_t percent = fitted::kSlowProductPercent + (sizes.computes_weight ? fitted::kStoredWeightPercent : 0);
  const bool is_slow = cost > fitted::kShortProduct * fitted::kRoundTripBytes &&
                       100 * cost > percent * weight_bytes(plain) / target.sm_count;
  return is_slow ? "its input is so large beside its weight that the library is quicker" : "";
}

ProductPlan plan_product(const Graph& graph, const Partition& parts, const Segment& segment, const Target& target,
                         const Constraints& constraints) {
  std::optional<ProductWork> work = product_work(graph, segment.anchors[0].node, segment.inner, parts.is_anchor);
  NVF_ENSURE(work);
  const ProductShape shape = shape_of(*work);
  const auto* given = std::get_if<ProductChoices>(&constraints.fixed);
  ProductChoices choices =
      given ? *given : named_candidate(product_candidates(shape, target, constraints), constraints.candidate);
  std::vector<NodeId> settled = settled_weights(graph, parts, segment, *work);
  choices.loads_early &= !settled.empty();
  return {{choices, shape}, std::move(*work), std::move(settled)};
}

std::string describe(const ProductPlan& plan) {
  std::string text = fmt::format(
      "{} by {} of depth {}, with {} for each; a block takes {} of {} features, by {} x {} along the depth, in {} of "
      "{}",
      counted(plan.shape.rows, "row"), counted(plan.shape.features, "feature"), plan.shape.depth,
      counted(plan.shape.sums, "sum"), counted(plan.tiles_in_block, "tile"), plan.tile(),
      counted(plan.feature_warps, "warp"), plan.depth_warps, counted(plan.steps(), "step"),
      counted(plan.runs, "vector"));
  if (plan.cluster > 1) text += fmt::format("; a cluster of {} shares the depth", plan.cluster);
  if (!plan.work.reductions.empty()) text += "; each block reduces the input for itself";
  if (plan.shares_sm) text += "; it takes half of each SM";
  if (plan.uses_dependent_launch)
    text += fmt::format("; weights are {} while the kernel before ends", plan.loads_early ? "loaded" : "prefetched");
  return text;
}

}  // namespace nvfuser
