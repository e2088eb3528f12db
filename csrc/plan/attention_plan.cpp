#include "plan/attention_plan.h"

#include <numeric>
#include <utility>

#include "plan/named_candidate.h"
#include "plan/reduction_group.h"
#include "support/counted.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

using Stream = AttentionWorkload::Stream;

constexpr int64_t kWordBytes = 4;

void check_fixed(const AttentionChoices& fixed, const Target& target) {
  const auto check = [](const char* name, int64_t given, int64_t least, int64_t most, bool is_power_of_two) {
    NVF_REQUIRE(given == 0 || (least <= given && given <= most && (!is_power_of_two || given == floor_pow2(given))),
                "attention's {}: expected {}{} to {}, but got {}", name, is_power_of_two ? "a power of two from " : "",
                least, most, given);
  };
  check("queries", fixed.queries, 1, fitted::kMostFixedUnroll, false);
  check("lanes", fixed.lanes, 1, kWarp, true);
  check("keys_in_flight", fixed.keys_in_flight, 1, fitted::kMostFixedUnroll, false);
  check("threads", fixed.threads, kWarp, target.threads_per_block, true);
  check("blocks", fixed.blocks, 1, kMostGridY, false);
  check("blocks_per_sm", fixed.blocks_per_sm, 1, fitted::kMostBlocksPerSm, false);
}

int64_t vector_width_of(const Stream& stream) {
  return std::gcd(stream.width, std::min(Node::kVectorBytes / stream.widest, fitted::kMostKeyVector));
}

Tiling tiling_of(const Stream& stream, int64_t lanes) {
  const int64_t width = vector_width_of(stream);
  return {width, lanes, ceil_div(stream.width, width * lanes)};
}

/// A lane takes one vector of a key. With few queries it takes more, which saves shuffles and repeated work on scores.
int64_t choose_lanes(const AttentionWorkload& work) {
  const auto vectors = [](const Stream& stream) { return stream.width / vector_width_of(stream); };
  int64_t lanes = std::min(kWarp, ceil_pow2(std::max(vectors(work.key_stream), vectors(work.value_stream))));
  const auto sums_with = [&](int64_t count) {
    return work.queries * tiling_of(work.value_stream, count).tile() / count;
  };
  while (lanes > kCacheLineBytes / Node::kVectorBytes && sums_with(lanes / 2) <= fitted::kFewWeightedSums) lanes /= 2;
  return lanes;
}

int64_t bytes_per_key(const AttentionPlan& plan) {
  const int64_t bytes =
      plan.depth.tile() * plan.work.key_stream.bytes + plan.columns.tile() * plan.work.value_stream.bytes;
  return std::max<int64_t>(bytes / plan.lanes, 1);
}

bool suits_tensor_cores(const AttentionPlan& plan, const Target& target) {
  const auto fits = [](const Stream& stream) {
    return vector_width_of(stream) * stream.widest == Node::kVectorBytes && stream.width <= fitted::kWidestMmaHead;
  };
  return target.architecture >= 80 && plan.work.narrow && fits(plan.work.key_stream) && fits(plan.work.value_stream) &&
         plan.queries <= AttentionPlan::kQuads && (plan.lanes == 0 || plan.lanes == AttentionPlan::kQuads) &&
         plan.keys_in_flight % AttentionPlan::kQuad == 0 && plan.keys_in_flight <= 2 * AttentionPlan::kQuad;
}

void choose_mma_tile(AttentionPlan& plan, const Target& target) {
  const AttentionWorkload& work = plan.work;
  plan.lanes = AttentionPlan::kQuads;
  plan.depth = tiling_of(work.key_stream, AttentionPlan::kQuad);
  plan.columns = tiling_of(work.value_stream, AttentionPlan::kQuads);
  if (plan.queries == 0) plan.queries = ceil_div(work.queries, ceil_div(work.queries, AttentionPlan::kQuads));
  plan.queries = std::min(plan.queries, work.queries);
  if (plan.keys_in_flight != 0) return;
  plan.keys_in_flight = AttentionPlan::kQuad;
  // Smaller tiles are better while each can have a warp to itself.
  const int64_t threads = work.heads * plan.query_tiles() * ceil_div(work.keys, plan.keys_per_warp()) * kWarp;
  if (threads > target.sm_count * fitted::kMediumBlock && work.keys > plan.keys_per_warp() &&
      plan.keys_in_flight * bytes_per_key(plan) <= fitted::kKeyBytesInFlight)
    plan.keys_in_flight *= 2;
}

void choose_scalar_tile(AttentionPlan& plan) {
  const AttentionWorkload& work = plan.work;
  if (plan.lanes == 0) plan.lanes = choose_lanes(work);
  plan.depth = tiling_of(work.key_stream, plan.lanes);
  plan.columns = tiling_of(work.value_stream, plan.lanes);
  if (plan.queries == 0) {
    const int64_t most = std::clamp<int64_t>(fitted::kMostWeightedSums / plan.own_columns(), 1, fitted::kMostQueries);
    plan.queries = ceil_div(work.queries, ceil_div(work.queries, most));
  }
  plan.queries = std::min(plan.queries, work.queries);
  if (plan.keys_in_flight == 0) {
    // Elements that are loaded singly take a register each, however narrow they are.
    const int64_t loads = plan.depth.unroll + plan.columns.unroll;
    const int64_t most = std::min({fitted::kKeyBytesInFlight / std::max(bytes_per_key(plan), kWordBytes * loads),
                                   fitted::kMostScores / plan.queries, fitted::kMostUnroll,
                                   ceil_pow2(ceil_div(work.keys, plan.slots()))});
    plan.keys_in_flight = floor_pow2(std::max<int64_t>(most, 1));
  }
}

int64_t registers_for(const AttentionPlan& plan, const Constraints& constraints) {
  // On tensor cores a thread has sums for two queries, and scores for one.
  const int64_t totals = plan.is_on_tensor_cores() ? 2 * plan.own_columns() + plan.keys_in_flight
                                                   : plan.queries * (plan.own_columns() + plan.keys_in_flight + 2);
  const int64_t loaded = plan.keys_in_flight * bytes_per_key(plan) / kWordBytes;
  return std::max(totals + loaded + fitted::kAttentionRegisters, constraints.least_registers);
}

/// Short work is bound by latency, so it takes one block of each SM and leaves room for the neighbouring kernels.
int64_t warps_for_head(const AttentionPlan& plan, const Target& target, int64_t registers) {
  const int64_t tiles = ceil_div(plan.work.keys, plan.keys_per_warp());
  const auto with_threads_on_sm = [&](int64_t threads) {
    return target.sm_count * threads / kWarp / (plan.work.heads * plan.query_tiles());
  };
  const int64_t most = target.blocks_per_sm_with(registers, fitted::kMediumBlock) * fitted::kMediumBlock;
  const bool is_short = tiles <= with_threads_on_sm(fitted::kMediumBlock) * fitted::kFewKeyTiles;
  const int64_t warps = with_threads_on_sm(target.has_dependent_launch() && is_short ? fitted::kMediumBlock : most);
  return std::min(std::max(warps, fitted::kSmallBlock / kWarp), ceil_pow2(tiles));
}

int64_t choose_blocks(const AttentionPlan& plan, const Target& target, int64_t warps, int64_t registers) {
  const int64_t wanted = std::clamp<int64_t>(warps / plan.warps(), 1, fitted::kMostBlocksPerHead);
  // Large clusters leave some SMs of each GPC unused, and one cluster too many would be a second wave.
  const int64_t room = target.blocks_per_sm_with(registers, plan.threads) * target.sm_count * 9 / 10;
  const int64_t fitting = std::max<int64_t>(room / (plan.work.heads * plan.query_tiles()), 2);
  const int64_t in_one_launch = floor_pow2(std::min({wanted, fitting, target.cluster_size}));
  const auto tiles_with = [&](int64_t blocks) {
    return ceil_div(plan.work.keys, blocks * plan.warps() * plan.keys_per_warp());
  };
  const bool repays_launch = tiles_with(in_one_launch) - tiles_with(wanted) >= fitted::kFewKeyTiles;
  return wanted >= 2 * in_one_launch && repays_launch ? wanted : in_one_launch;
}

void choose_grid(AttentionPlan& plan, const Target& target, const Constraints& constraints) {
  const AttentionChoices& fixed = constraints.attention;
  const int64_t registers = registers_for(plan, constraints);
  const int64_t warps = warps_for_head(plan, target, registers);
  if (plan.threads == 0)
    plan.threads = floor_pow2(std::min({warps * kWarp, fitted::kMediumBlock, target.threads_per_block}));
  for (;;) {
    if (fixed.blocks == 0) plan.blocks = choose_blocks(plan, target, warps, registers);
    const bool is_cluster = plan.blocks <= target.cluster_size && plan.blocks == floor_pow2(plan.blocks);
    plan.split = plan.blocks == 1 ? Split::Block : is_cluster ? Split::Cluster : Split::Grid;
    if (plan.shared_bytes() <= target.shared_bytes_per_block) break;
    if (fixed.threads == 0 && plan.threads > kWarp) {
      plan.threads /= 2;
      continue;
    }
    NVF_REQUIRE(fixed.queries == 0 && plan.queries > 1,
                "this attention needs {} bytes of shared memory in a block, but the GPU has {}", plan.shared_bytes(),
                target.shared_bytes_per_block);
    plan.queries = ceil_div(plan.queries, 2);
  }
  if (plan.blocks_per_sm == 0) plan.blocks_per_sm = target.blocks_per_sm_with(registers, plan.threads);
}

}  // namespace

int64_t AttentionPlan::shared_bytes() const {
  return buffer_bytes(query_words(), kWordBytes) + buffer_bytes(warp_exchange_words(), kWordBytes) +
         (split == Split::Cluster ? buffer_bytes(cluster_exchange_words(), kWordBytes) : 0);
}

AttentionPlan plan_attention(AttentionWorkload work, const Target& target, Constraints constraints) {
  if (const std::string name = std::exchange(constraints.candidate, {}); !name.empty())
    constraints.attention = named_candidate(attention_candidates(work, target, constraints), name);
  check_fixed(constraints.attention, target);
  AttentionPlan plan{constraints.attention, std::move(work)};
  const bool may_use_mma = suits_tensor_cores(plan, target);
  NVF_REQUIRE(may_use_mma || !plan.is_on_tensor_cores(),
              "attention's uses_tensor_cores: these operands or the other choices do not suit tensor cores");
  plan.uses_tensor_cores = plan.uses_tensor_cores.value_or(may_use_mma);
  plan.is_on_tensor_cores() ? choose_mma_tile(plan, target) : choose_scalar_tile(plan);
  choose_grid(plan, target, constraints);
  plan.prefetches = plan.prefetches.value_or(true);
  plan.uses_dependent_launch = target.has_dependent_launch();
  return plan;
}

std::string AttentionChoices::name() const {
  return fmt::format("tensor_cores={}, queries={}, keys_in_flight={}, threads={}, blocks={}, prefetches={}",
                     uses_tensor_cores.value_or(true), queries, keys_in_flight, threads, blocks,
                     prefetches.value_or(true));
}

std::vector<AttentionChoices> attention_candidates(const AttentionWorkload& work, const Target& target,
                                                   Constraints constraints) {
  const AttentionPlan proposal = plan_attention(work, target, constraints);
  const AttentionChoices given = constraints.attention;
  std::vector<AttentionChoices> edits;
  for (const auto field : {&AttentionChoices::blocks, &AttentionChoices::threads, &AttentionChoices::keys_in_flight}) {
    for (const int64_t other : {proposal.*field / 2, proposal.*field * 2}) {
      if (other > 0) edits.emplace_back(given).*field = other;
    }
  }
  if (proposal.queries > 1) edits.emplace_back(given).queries = ceil_div(proposal.queries, 2);
  if (proposal.is_on_tensor_cores()) edits.emplace_back(given).uses_tensor_cores = false;
  edits.emplace_back(given).prefetches = false;
  std::vector<AttentionChoices> all = {given};
  for (const AttentionChoices& edit : edits) {
    constraints.attention = edit;
    try {
      plan_attention(work, target, constraints);
      all.push_back(edit);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an edit that is refused is no candidate
    }
  }
  return all;
}

std::string describe(const AttentionPlan& plan) {
  const AttentionWorkload& work = plan.work;
  std::string text = fmt::format(
      "attention over {} of {}, with {} for each; a block of {} threads takes {} of those, and a warp {} at a time, {}",
      counted(work.heads, "head"), counted(work.keys, "key"),
      work.queries == 1 ? "1 query" : fmt::format("{} queries", work.queries), plan.threads, plan.queries,
      counted(plan.keys_per_warp(), "key"),
      plan.is_on_tensor_cores() ? "on tensor cores" : fmt::format("by {} each", counted(plan.lanes, "lane")));
  if (plan.split != Split::Block) {
    text += fmt::format("; each head is shared by {} blocks of {}", plan.blocks,
                        plan.split == Split::Cluster ? "a cluster" : "the grid, over 2 launches");
  }
  return work.masks.empty() ? text : text + "; keys that are masked with -inf are skipped";
}

}  // namespace nvfuser
