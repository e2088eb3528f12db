#include <algorithm>
#include <cmath>
#include <ranges>

#include "graph/rewrites.h"

namespace nvfuser {
namespace {

constexpr int64_t kRanks = int64_t{1} << 32;

/// This inverts `uniform_rank`, and then follows `uniform_float`. Both are in device/random.cuh.
float draw_of_rank(int64_t rank) {
  constexpr int64_t kWordsThatWrap = 128;
  return rank < kWordsThatWrap ? 0 : std::fma(static_cast<float>(rank - kWordsThatWrap), 0x1p-32F, 0x1p-33F);
}

}  // namespace

Graph compare_draws_as_integers(Graph graph) {
  const std::vector<int> uses = graph.use_counts();
  // Any other user would draw a second time.
  std::vector<bool> has_own_draw;
  for (const Node& node : graph.nodes) {
    has_own_draw.push_back(node.op() && graph[node.operands[0]].computes("random_uniform_float") &&
                           uses[node.operands[0]] == 1);
  }
  if (std::ranges::count(has_own_draw, true) == 0) return graph;
  return remove_dead_nodes(transform_nodes(std::move(graph), [&](Graph& made, NodeId id, Node& node) {
    if (!has_own_draw[id]) return;
    const bool is_at_least = node.computes("ge") || node.computes("gt");
    if (!is_at_least && !node.computes("lt") && !node.computes("le")) return;
    const Node draw = made[node.operands[0]];
    const auto* constant = made[node.operands[1]].if_is<attributes::Constant>();
    if (draw.shape != node.shape || !constant) return;
    const auto bound = static_cast<float>(std::get<double>(constant->value));
    const bool bound_is_below = node.computes("gt") || node.computes("le");
    const auto is_below = [&](int64_t rank) {
      return bound_is_below ? draw_of_rank(rank) <= bound : draw_of_rank(rank) < bound;
    };
    const auto ranks = std::views::iota(int64_t{0}, kRanks);
    const int64_t below = std::ranges::partition_point(ranks, is_below) - ranks.begin();
    if (below == kRanks || std::isnan(bound)) return;
    node.operands = draw.operands;
    node.operands.push_back(made.add(constant_node(DataType::Int, {}, below, constant->is_dynamic)));
    node.as<attributes::Elementwise>().op = &op_named(is_at_least ? "random_at_least" : "random_below");
  }));
}

}  // namespace nvfuser
