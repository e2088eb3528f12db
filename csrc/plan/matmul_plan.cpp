#include "plan/matmul_plan.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "plan/named_candidate.h"
#include "support/counted.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

constexpr int64_t kBox = MatmulShape::kBox;
/// In each clock, an SM's tensor cores do this many multiplications.
constexpr int64_t kProductsInClock = 2048;
constexpr int64_t kMostStages = 8;
constexpr int64_t kLeastStages = 3;
constexpr int64_t kMostAccumulators = 192;
constexpr int64_t kLeastEpilogueRegisters = 64;
constexpr int64_t kMbarrierBytes = 256;

struct Arrangement {
  int64_t bands;
  int64_t columns;
  int64_t epilogue_warps;
  /// The measured time of its steps, beside those of the best.
  int64_t percent;
};

// The planner chooses among these. A user may ask for others.
constexpr std::array<Arrangement, 8> kArrangements = {{{2, 192, 0, 100},
                                                       {3, 128, 0, 101},
                                                       {1, 256, 0, 103},
                                                       {2, 128, 0, 104},
                                                       {2, 64, 0, 135},
                                                       {1, 192, 4, 102},
                                                       {2, 128, 8, 107},
                                                       {1, 128, 8, 110}}};

const Arrangement* arrangement_of(const MatmulChoices& choices) {
  const auto* const found = std::ranges::find_if(kArrangements, [&](const Arrangement& each) {
    return each.bands == choices.bands && each.columns == choices.columns &&
           each.epilogue_warps == choices.epilogue_warps;
  });
  return found == kArrangements.end() ? nullptr : found;
}

std::string shown(int64_t number) { return std::to_string(number); }
std::string shown(const std::pair<int64_t, int64_t>& sides) {
  return fmt::format("{} x {}", sides.first, sides.second);
}

int64_t instructions_for(const Graph& graph, const Flow& value) {
  const Node& node = graph[value.node];
  if (value.kind != FlowKind::Apply) return value.kind == FlowKind::Leaf || value.kind == FlowKind::Load ? 0 : 1;
  if (!node.op()) return 1;
  const int64_t width = dataTypeSize(value.dtype) > 4 ? 2 : 1;
  if (node.op()->approximates) return node.computes("erf") ? fitted::kMathFunctionCost : fitted::kMathFunctionCost / 3;
  if (node.has(Trait::LongCode | Trait::Branches)) return width * 10 * fitted::kMathFunctionCost;
  const bool is_function = node.has(Trait::MediumCode | Trait::Random) || node.op()->result == Result::Floating;
  return width * (is_function ? 2 * fitted::kMathFunctionCost : 1);
}

MatmulShape shape_of(const Graph& graph, const MatmulWork& work) {
  MatmulShape shape{work.batch, work.rows, work.columns, std::ssize(work.panels), work.least_panel};
  for (const auto& term : graph[work.panels[0].matmul].as<attributes::Matmul>().terms)
    shape.steps += ceil_div(term.depth, kBox);
  shape.lanes = kBox / MatmulWork::kThreadColumns;
  // A vector's address and its access take a few instructions, and so does each step of a shuffle.
  constexpr int64_t kAccess = 4;
  int64_t in_vector = kAccess * std::ssize(work.sums);
  for (const Flow& value : work.flow.values) {
    in_vector += instructions_for(graph, value);
    if (value.kind != FlowKind::Load || std::ranges::count(work.held, value.node) != 0) continue;
    const auto follows = [&](const Flow& other) {
      return other.kind == FlowKind::Load && other.node == value.node && value.index - other.index == 1;
    };
    in_vector += std::ranges::any_of(work.flow.values, follows) ? 0 : kAccess;
    if (value.index.mentions(MatmulWork::kRow)) shape.side_bytes += dataTypeSize(value.dtype);
  }
  for (const MatmulWork::Result& result : work.results) {
    if (result.kind == MatmulWork::Result::Kind::AlongRow) {
      shape.lanes = std::max(shape.lanes, result.span / MatmulWork::kThreadColumns);
      shape.instructions += 3 * kAccess;
    }
    const bool is_vector = result.kind == MatmulWork::Result::Kind::Elements &&
                           result.offsets.back() - result.offsets[0] == work.width - 1;
    if (result.kind == MatmulWork::Result::Kind::Elements)
      shape.stored_bytes += MatmulWork::kThreadColumns * dataTypeSize(graph[result.node].dtype);
    // Each single store of a warp is a transaction for each lane.
    in_vector += is_vector                                           ? kAccess
                 : result.kind == MatmulWork::Result::Kind::Elements ? work.width * kWarp
                                                                     : work.width;
  }
  const int64_t vectors = MatmulWork::kThreadColumns / work.width;
  shape.instructions += in_vector * vectors;
  shape.side_bytes *= vectors;
  return shape;
}

int64_t rows_of_lane(const MatmulShape& shape) { return fitted::kColumnPartialRows * shape.lanes / kWarp; }

/// Makes the other choices, given the tile and the cluster. Returns whether the result can run.
bool complete(MatmulTiling& tiling, const Target& target, const Constraints& constraints) {
  const MatmulShape& shape = tiling.shape;
  if (tiling.columns % (shape.panels * shape.least_panel) != 0 || tiling.cluster() > target.cluster_size ||
      tiling.cluster() > target.sm_count)
    return false;
  const int64_t room = target.shared_bytes_per_block - kMbarrierBytes - 2 * tiling.tile_rows() * tiling.columns;
  tiling.stages = std::min(room / (2 * tiling.stage_elements()), kMostStages);
  constexpr int64_t kOtherRegisters = 40;
  const int64_t loaded = shape.side_bytes + shape.panels * Node::kVectorBytes;
  const int64_t most =
      std::min(4 * (tiling.epilogue_registers() - kOtherRegisters) / loaded,
               fitted::kMostEpilogueInstructions * (shape.side_bytes > 0 ? 2 : 1) / shape.instructions);
  tiling.unroll = constraints.least_registers ? 1 : floor_pow2(std::clamp<int64_t>(most, 1, fitted::kMostUnroll));
  tiling.prefetches = shape.steps < fitted::kLongMatmul;
  // The tiles that run together should be near a square.
  const double square = std::sqrt(static_cast<double>(tiling.most_clusters * tiling.columns * tiling.cluster_across) /
                                  static_cast<double>(tiling.tile_rows() * tiling.cluster_down));
  tiling.band = std::max<int64_t>(std::llround(square), 1);
  return true;
}

/// Whether a tiling that can run may also be quick.
bool is_worth_trying(const MatmulTiling& tiling, const Constraints& constraints) {
  // Sharing the far smaller operand would save little.
  return tiling.stages >= kLeastStages && (tiling.cluster_across == 1 || tiling.columns <= 2 * tiling.tile_rows()) &&
         (constraints.least_registers == 0 || tiling.epilogue_registers() > fitted::kManyRegisters);
}

MatmulTiling tiling_of(const MatmulChoices& choices, const MatmulShape& shape, const Target& target) {
  const int64_t clusters = target.sm_count / (choices.cluster_down * choices.cluster_across);
  return {choices, shape, choices.is_persistent ? clusters : INT32_MAX};
}

/// Every tiling that can run, with those that are expected to be quickest first.
std::vector<MatmulTiling> all_tilings(const MatmulShape& shape, const Target& target, const Constraints& constraints) {
  std::vector<MatmulTiling> found;
  for (const int64_t warps : {0, 4, 8}) {
    for (int64_t columns = kBox; columns <= 4 * kBox; columns += kBox) {
      for (int64_t bands = 1; bands <= (warps == 0 ? 4 : 2); ++bands) {
        for (const auto& [down, across] : {std::pair(1, 1), std::pair(2, 1), std::pair(1, 2)}) {
          MatmulTiling tiling = tiling_of({bands, columns, warps, down, across}, shape, target);
          const bool has_registers = warps == 0 ? tiling.accumulators() <= kMostAccumulators
                                                : tiling.epilogue_registers() >= kLeastEpilogueRegisters &&
                                                      tiling.instruction_columns() % kBox == 0;
          if (has_registers && complete(tiling, target, constraints) && tiling.stages >= 2) found.push_back(tiling);
        }
      }
    }
  }
  std::ranges::stable_sort(found, {}, [&](const MatmulTiling& each) {
    return std::pair(!arrangement_of(each) || !is_worth_trying(each, constraints), expected_nanoseconds(each));
  });
  return found;
}

/// The best tiling that has what is asked.
MatmulChoices constrained(const MatmulShape& shape, const MatmulConstraints& fixed, const Target& target,
                          const Constraints& constraints) {
  std::vector<MatmulTiling> left = all_tilings(shape, target, constraints);
  const auto keep = [&](const auto& asked, const auto& value_of, const auto& suits) {
    if (!asked.value) return;
    std::set<std::string> possible;
    for (const MatmulTiling& each : left) possible.insert(shown(value_of(each)));
    std::erase_if(left, [&](const MatmulTiling& each) { return !suits(value_of(each), *asked.value); });
    NVF_REQUIRE(!left.empty(),
                "{}: it asks for {}, but with this epilogue and the other parameters there is room for {}", asked.name,
                shown(*asked.value), fmt::join(possible, ", "));
  };
  const std::equal_to<> equal;
  keep(fixed.takes_turns, [](const MatmulTiling& each) { return each.is_ping_pong(); }, equal);
  keep(fixed.tile, [](const MatmulTiling& each) { return std::pair(each.tile_rows(), each.columns); }, equal);
  keep(fixed.instruction_columns, [](const MatmulTiling& each) { return each.instruction_columns(); }, equal);
  keep(
      fixed.cluster, [](const MatmulTiling& each) { return std::pair(each.cluster_down, each.cluster_across); }, equal);
  NVF_REQUIRE(fixed.stages.value.value_or(2) >= 2, "{}: a ring has at least 2 stages", fixed.stages.name);
  keep(fixed.stages, [](const MatmulTiling& each) { return each.stages; }, std::greater_equal());
  MatmulTiling chosen = left.at(0);
  chosen.stages = fixed.stages.value.value_or(chosen.stages);
  if (fixed.band.value) chosen.band = std::min(*fixed.band.value, chosen.tiles_down());
  chosen.is_persistent = fixed.is_persistent;
  return chosen;
}

/// What a product of many tiles loses by the operands that its clusters each read from L2.
int64_t operand_percent(const MatmulTiling& tiling) {
  constexpr int64_t kSide = 2 * kBox;
  const int64_t read =
      50 * kSide / (tiling.tile_rows() * tiling.cluster_down) + 50 * kSide / (tiling.columns * tiling.cluster_across);
  return std::max<int64_t>(read - fitted::kFreeOperandPercent, 0) * fitted::kOperandCostPercent / 100;
}

int64_t nanoseconds_of(int64_t clocks) { return clocks * 1000 / fitted::kLoadedMegahertz; }

}  // namespace

std::string MatmulChoices::to_string() const {
  return fmt::format(
      "MatmulChoices(bands={}, columns={}, epilogue_warps={}, cluster_down={}, cluster_across={}, stages={}, "
      "unroll={}, "
      "band={}, prefetches={})",
      bands, columns, epilogue_warps, cluster_down, cluster_across, stages, unroll, band, prefetches);
}

std::string MatmulChoices::name() const {
  return fmt::format("bands={}, columns={}, epilogue_warps={}, cluster={}x{}", bands, columns, epilogue_warps,
                     cluster_down, cluster_across);
}

int64_t MatmulTiling::registers_of(int64_t warpgroup) const {
  constexpr int64_t kForProducer = 40;
  constexpr int64_t kLeastForProducer = 32;
  constexpr int64_t kBesideAccumulators = 32;
  const int64_t warpgroups = threads() / MatmulShape::kWarpgroup;
  const int64_t all = warpgroups * registers_at_start();
  if (is_ping_pong()) return warpgroup < 2 ? (all - kForProducer) / 2 / 8 * 8 : kForProducer;
  const int64_t consumer = accumulators() + kBesideAccumulators;
  const int64_t producer = warpgroups > 4 ? kLeastForProducer : kForProducer;
  if (warpgroup < 2) return consumer;
  return warpgroup + 1 == warpgroups ? producer : (all - 2 * consumer - producer) / (warpgroups - 3) / 8 * 8;
}

int64_t MatmulTiling::pieces() const {
  return tile_rows() / fitted::kColumnPartialRows * (panel_columns() / piece_columns());
}

int64_t expected_nanoseconds(const MatmulTiling& tiling) {
  const MatmulShape& shape = tiling.shape;
  const int64_t elements = tiling.tile_rows() * tiling.columns;
  const Arrangement* arrangement = arrangement_of(tiling);
  const int64_t products =
      shape.steps * elements * kBox / kProductsInClock * (arrangement ? arrangement->percent : 100) / 100;
  // A warp that has a scheduler to itself issues in two clocks of three, and two warps keep it nearly busy.
  const int64_t warps = tiling.warps_in_epilogue();
  const int64_t rows = ceil_div(tiling.pieces(), warps) * rows_of_lane(shape);
  const int64_t issued = rows * shape.instructions * warps / 4;
  const int64_t moving = rows * warps * kWarp * (shape.stored_bytes + shape.side_bytes) / fitted::kEpilogueBytesInClock;
  const int64_t waiting = shape.side_bytes > 0 ? rows / tiling.unroll * fitted::kSideLoadClocks * 4 / warps : 0;
  const int64_t epilogue =
      elements / fitted::kStagedSumsInClock + issued * (warps > 4 ? 11 : 15) / 10 + moving + waiting;
  const int64_t percent = 100 + (tiling.iterations() >= fitted::kManyMatmulTiles ? operand_percent(tiling)
                                 : tiling.cluster() > 1                          ? fitted::kClusterPercent
                                                                                 : 0);
  const int64_t tile =
      std::max(products + issued * fitted::kHiddenIssuePercent / 100,
               (epilogue * fitted::kLoneEpiloguePercent + products * fitted::kHiddenProductPercent) / 100);
  return nanoseconds_of(((tiling.iterations() - 1) * tile + products + epilogue / 2) * percent / 100) +
         fitted::kMatmulStartNanoseconds;
}

int64_t library_nanoseconds(const attributes::Matmul& matmul, const Target& target) {
  const int64_t depth = round_up(matmul.terms[0].depth, kBox);
  const int64_t results = matmul.batch * round_up(matmul.rows, kBox) * round_up(matmul.columns, kBox);
  const int64_t clocks = results / target.sm_count * (depth + kBox / 2) / kProductsInClock;
  return nanoseconds_of(clocks) * fitted::kLibraryPercent / 100 + fitted::kMatmulStartNanoseconds;
}

std::vector<MatmulChoices> matmul_candidates(const MatmulShape& shape, const Target& target,
                                             const Constraints& constraints) {
  std::vector<MatmulTiling> found;
  for (const Arrangement& each : kArrangements) {
    for (const auto& [down, across] : {std::pair(1, 1), std::pair(2, 1), std::pair(1, 2)}) {
      MatmulTiling tiling = tiling_of({each.bands, each.columns, each.epilogue_warps, down, across}, shape, target);
      if (complete(tiling, target, constraints) && is_worth_trying(tiling, constraints)) found.push_back(tiling);
    }
  }
  std::ranges::stable_sort(found, {}, expected_nanoseconds);
  return {found.begin(), found.end()};
}

MatmulPlan plan_matmul(const Graph& graph, const Partition& parts, const Segment& segment, const Target& target,
                       const Constraints& constraints) {
  std::optional<MatmulWork> work =
      matmul_work(graph, graph[segment.anchors[0].node].matmul_kernel, parts.is_anchor, parts.is_stored);
  NVF_ENSURE(work);
  const MatmulShape shape = shape_of(graph, *work);
  const auto* given = std::get_if<MatmulChoices>(&constraints.fixed);
  const auto* edits = std::get_if<MatmulConstraints>(&constraints.fixed);
  const MatmulChoices choices =
      given   ? *given
      : edits ? constrained(shape, *edits, target, constraints)
              : named_candidate(matmul_candidates(shape, target, constraints), constraints.candidate);
  return {tiling_of(choices, shape, target), std::move(*work), target.has_dependent_launch()};
}

std::string describe(const MatmulPlan& plan) {
  const MatmulShape& shape = plan.shape;
  std::string text = fmt::format(
      "{} by {} in {}; a block takes {} of {} x {}, in {} through {}; {}", counted(shape.batch * shape.rows, "row"),
      counted(shape.columns, "column"), counted(shape.panels, "panel"), counted(plan.iterations(), "tile"),
      plan.tile_rows(), plan.columns, counted(shape.steps, "step"), counted(plan.stages, "stage"),
      plan.is_ping_pong() ? "two warpgroups take turns to multiply and to run the epilogue"
                          : fmt::format("two warpgroups multiply, and {} warps run the epilogue", plan.epilogue_warps));
  if (plan.cluster() > 1)
    text += fmt::format("; a cluster of {} shares the {} matrix", plan.cluster(),
                        plan.cluster_down > 1 ? "second" : "first");
  return text;
}

}  // namespace nvfuser
