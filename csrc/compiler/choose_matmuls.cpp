// Each product is tried in several forms. The whole graph is partitioned for each, and the quickest is kept.

#include "compiler/choose_matmuls.h"

#include <algorithm>
#include <ranges>

#include "explain/transfers.h"
#include "graph/matmuls.h"
#include "graph/rewrites.h"
#include "partition/matmul_claims.h"
#include "partition/matmul_partials.h"
#include "partition/matmul_space.h"
#include "plan/column_sums.h"
#include "plan/matmul_plan.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

bool has_scatter(const Graph& graph, NodeId first, NodeId last) {
  return std::any_of(&graph[first], &graph[last], [](const Node& node) { return node.kind == NodeKind::Scatter; });
}

/// The Result of a call that is still in the graph, or -1.
NodeId result_of(const Graph& graph, const LibraryOp* op) {
  const auto found = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return node.kind == NodeKind::Result && graph[node.operands[0]].as<attributes::Library>().op.get() == op;
  });
  return found == graph.nodes.end() ? -1 : static_cast<NodeId>(found - graph.nodes.begin());
}

struct Cost {
  int64_t nanoseconds = 0;
  /// A product that is stored only for later kernels takes memory too, which counts as much as writing it again.
  int64_t for_memory = 0;
  /// What all the steps move, and what the kernel in hand stores.
  int64_t moved_bytes = 0;
  int64_t stored_bytes = 0;

  int64_t total() const { return nanoseconds + for_memory; }
};

/// Merely moving bytes from the next kernel to beneath a product gains too little to be sure of, as when a float32
/// residual leaves a norm. One that is only reduced saves so much memory that it may take a little longer.
bool gains(const Cost& generated, const Cost& library, int64_t product_bytes) {
  const bool is_only_reduced = fitted::kLeastReduction * generated.stored_bytes <= product_bytes;
  const int64_t percent = is_only_reduced ? fitted::kUnstoredProductPercent : 100;
  return 2 * (library.moved_bytes - generated.moved_bytes) >= product_bytes &&
         100 * generated.nanoseconds < percent * library.nanoseconds;
}

class Chooser {
 public:
  Chooser(Graph graph, const Target& target) : graph_(std::move(graph)), target_(target) {}

  /// Later products go first, so that an epilogue's other operands are ready before its kernel would have run.
  Graph run(MatmulPolicy usual, const ProductRoutes& routes) && {
    std::vector<std::shared_ptr<const LibraryOp>> calls;
    for (const Node& node : graph_.nodes) {
      const auto* call = node.if_is<attributes::Library>();
      if (call && !call->reason.empty()) calls.push_back(call->op);
    }
    for (const auto& call : calls | std::views::reverse) {
      const NodeId result = result_of(graph_, call.get());
      if (result < 0) continue;
      policy_ = policy_of(*call, routes, usual);
      const std::string_view reason =
          routes.contains(call.get()) && policy_ == MatmulPolicy::Never ? kMeasuredSlower : generate(result);
      if (reason.empty()) continue;
      // A product of few rows has had its reason.
      const Shape& shape = graph_[result].shape;
      if (policy_ == MatmulPolicy::WherePossible ||
          (!shape.empty() && product(shape) > fitted::kMostProductRows * shape.back()))
        graph_.nodes[graph_[result].operands[0]].as<attributes::Library>().reason = reason;
    }
    return std::move(graph_);
  }

 private:
  /// Returns why it has not.
  std::string_view generate(NodeId result) {
    std::variant<Node, std::string_view> alone = as_matmul(graph_, result);
    if (const auto* reason = std::get_if<std::string_view>(&alone)) return *reason;
    if (!target_.has_wgmma()) return "large products are generated only for Hopper (sm_90)";
    if (policy_ == MatmulPolicy::Never) return "an option leaves large products to the library";
    const Node& matmul = std::get<Node>(alone);
    if (policy_ == MatmulPolicy::WhereQuicker && matmul.elements() < fitted::kLeastMatmulElements * target_.sm_count)
      return "it has too few tiles to fill the GPU";

    best_.reset();
    Graph single = graph_;
    single.nodes[result] = matmul;
    single.nodes[result].matmul_kernel = kernel_;
    try_with_siblings(single, result);
    try_epilogues(remove_dead_nodes(std::move(single)), false);
    if (const auto sum = sum_of_products(graph_, result); sum && !has_scatter(graph_, sum->first, sum->total))
      try_epilogues(remove_dead_nodes(with_sum(*sum)), true);
    if (policy_ == MatmulPolicy::WhereQuicker) {
      if (!best_) return "no work after it can be done a tile at a time, and the library is as quick alone";
      if (!gains(best_cost_, cost_of(graph_), matmul.bytes())) return kExpectedSlower;
    }
    graph_ = std::move(best_.value());
    ++kernel_;
    return {};
  }

  Graph with_sum(const SumOfProducts& sum) const {
    return transform_nodes(graph_, [&](Graph& made, NodeId id, Node& node) {
      if (id != sum.total) return;
      // No node before this one has been renumbered.
      Node matmul = sum.matmul;
      matmul.matmul_kernel = kernel_;
      node.kind = NodeKind::Cast;
      node.attributes = {};
      node.operands = {made.add(std::move(matmul))};
    });
  }

  /// Adds each other product of the same first matrix whose result meets this one's in pointwise work, as a gate's
  /// does.
  void try_with_siblings(const Graph& single, NodeId result) {
    const std::vector<Standing> standings = standings_towards(single, kernel_);
    std::vector<bool> is_met(single.size());
    for (NodeId id = single.size(); id-- > 0;) {
      if (single[id].is_always_anchor() || (!is_met[id] && standings[id] != Standing::Inside)) continue;
      for (const NodeId operand : single[id].operands) is_met[operand] = true;
    }
    for (NodeId id = 0; id < single.size(); ++id) {
      if (!is_met[id] || single[id].kind != NodeKind::Result) continue;
      std::variant<Node, std::string_view> other = as_matmul(single, id);
      Node* sibling = std::get_if<Node>(&other);
      if (!sibling || !share_first_matrix(single[result], *sibling) ||
          has_scatter(single, std::min(id, result), std::max(id, result)))
        continue;
      Graph both = single;
      sibling->matmul_kernel = kernel_;
      both.nodes[id] = std::move(*sibling);
      try_epilogues(remove_dead_nodes(std::move(both)), false);
    }
  }

  void try_epilogues(const Graph& graph, bool saves_already) {
    NodeId tried_size = 0;
    for (Graph trial : {graph, remove_dead_nodes(with_matmul_partials(graph, kernel_, false)),
                        remove_dead_nodes(with_matmul_partials(graph, kernel_, true))}) {
      if (std::exchange(tried_size, trial.size()) == trial.size()) continue;
      const std::vector<bool> is_anchor = choose_anchors(trial);
      const bool saves = gather_epilogue(trial, kernel_, is_anchor) > 0 || saves_already;
      const auto is_left_over = [](const Node& node) {
        return node.kind == NodeKind::Partial && node.matmul_kernel < 0;
      };
      if ((!saves && policy_ != MatmulPolicy::WherePossible) || std::ranges::any_of(trial.nodes, is_left_over) ||
          !matmul_work(trial, kernel_, is_anchor, is_anchor))
        continue;
      const Cost cost = cost_of(trial);
      if (best_ && cost.total() >= best_cost_.total()) continue;
      best_ = std::move(trial);
      best_cost_ = cost;
    }
  }

  /// Where every product is to be generated, this counts only bytes and launches.
  int64_t arithmetic_nanoseconds(const Graph& graph, const Partition& parts, const Segment& segment) const {
    if (policy_ == MatmulPolicy::WherePossible) return 0;
    if (segment.form == Form::Matmul) return expected_nanoseconds(plan_matmul(graph, parts, segment, target_, {}));
    if (!segment.is_library_call(graph) || !segment.accesses.back().is_write) return 0;
    const std::variant<Node, std::string_view> call = as_matmul(graph, segment.accesses.back().node);
    return call.index() == 0 ? library_nanoseconds(std::get<Node>(call).as<attributes::Matmul>(), target_) : 0;
  }

  Cost cost_of(Graph graph) const {
    Partition parts = partition(graph);
    if (split_column_sums(graph, parts, target_, {})) parts = partition(graph);
    const std::vector<int64_t> reachable = reachable_bytes(graph, parts.is_stored);
    const int64_t bytes_in_microsecond =
        std::max<int64_t>(target_.bytes_per_second / 100'000'000 * fitted::kCopyPercent, 1);
    Cost cost;
    for (const NodeId id : anchors_of_matmul(graph, kernel_)) {
      const bool is_kept = graph[id].kind == NodeKind::Matmul && parts.is_stored[id] &&
                           std::ranges::count(graph.outputs, id, &Output::node) == 0;
      cost.stored_bytes += parts.is_stored[id] ? graph[id].bytes() : 0;
      cost.for_memory += is_kept ? 1000 * graph[id].bytes() / bytes_in_microsecond : 0;
    }
    for (const Segment& segment : parts.segments) {
      int64_t bytes = 0;
      for (const Transfer& transfer : transfers_of(graph, segment, parts.is_stored, reachable)) bytes += transfer.bytes;
      cost.moved_bytes += bytes;
      const int64_t moving = 1000 * bytes / bytes_in_microsecond;
      const int64_t arithmetic = arithmetic_nanoseconds(graph, parts, segment);
      cost.nanoseconds +=
          std::max(moving + fitted::kLaunchNanoseconds, arithmetic + moving * fitted::kHiddenBytesPercent / 100);
    }
    return cost;
  }

  Graph graph_;
  const Target& target_;
  /// It is that of the product in hand.
  MatmulPolicy policy_ = MatmulPolicy::WhereQuicker;
  /// The number that the next generated kernel gets.
  int32_t kernel_ = 0;
  std::optional<Graph> best_;
  Cost best_cost_;
};

}  // namespace

Graph choose_matmuls(Graph graph, const Target& target, MatmulPolicy policy, const ProductRoutes& routes) {
  return Chooser(std::move(graph), target).run(policy, routes);
}

}  // namespace nvfuser
