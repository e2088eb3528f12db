#include "partition/products.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "graph/views.h"
#include "partition/product_work.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

bool is_pointwise(const Node& node) {
  return (node.kind == NodeKind::Elementwise || node.kind == NodeKind::Cast || node.kind == NodeKind::View) &&
         !node.runs_last();
}

struct Epilogue {
  NodeId product;
  /// What follows from the product, in order.
  std::vector<NodeId> nodes;
  /// Each of these is, at its place, the only one that later nodes use. The last is the best.
  std::vector<NodeId> ends;

  std::span<const NodeId> before_end() const { return {nodes.begin(), std::ranges::find(nodes, ends.back())}; }
};

Epilogue epilogue_of(const Graph& graph, NodeId id, const std::vector<int>& uses) {
  Epilogue epilogue{id, {id}, {id}};
  std::map<NodeId, int> uses_left = {{id, uses[id]}};
  const auto is_live = [&](NodeId operand) { return uses_left.contains(operand); };
  for (NodeId next = id + 1; next < graph.size() && std::ssize(epilogue.nodes) < fitted::kMostEpilogueNodes; ++next) {
    const Node& node = graph[next];
    if (std::ranges::none_of(node.operands, is_live)) continue;
    const bool is_plain_scatter =
        node.kind == NodeKind::Scatter && !node.as<attributes::Scatter>().combiner && !is_live(node.operands[0]);
    if ((!is_pointwise(node) && !is_plain_scatter) || product(domain_of(graph, next)) > graph[id].elements()) break;
    for (const NodeId operand : node.operands) {
      if (is_live(operand) && --uses_left[operand] == 0) uses_left.erase(operand);
    }
    uses_left[next] = uses[next];
    epilogue.nodes.push_back(next);
    if (uses_left.size() == 1) epilogue.ends.push_back(next);
    if (is_plain_scatter || node.has(Trait::EndsKernel)) break;
  }
  // Later kernels view and widen a value for nothing.
  const auto is_left_to_users = [&](NodeId end) {
    const Node& node = graph[end];
    const bool widens =
        node.kind == NodeKind::Cast && dataTypeSize(node.dtype) > dataTypeSize(graph[node.operands[0]].dtype);
    return (widens || is_plain_view(node)) && std::ranges::count(graph.outputs, end, &Output::node) == 0;
  };
  while (is_left_to_users(epilogue.ends.back())) epilogue.ends.pop_back();
  return epilogue;
}

std::vector<Epilogue> epilogues_of(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  std::vector<Epilogue> epilogues;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].kind == NodeKind::Product) epilogues.push_back(epilogue_of(graph, id, uses));
  }
  return epilogues;
}

class Claimer {
 public:
  Claimer(const Graph& graph, Claims& claims) : graph_(graph), claims_(claims), is_taken_(graph.size()) {
    for (NodeId id = graph.size(); id-- > 0;) {
      if (graph[id].kind == NodeKind::Scatter) overwritten_at_[graph[id].operands[0]] = id;
    }
    for (const NodeId id : claims.taken) is_taken_[id] = true;
  }

  void run() && {
    std::map<NodeId, std::vector<Epilogue>> waiting;
    for (Epilogue& epilogue : epilogues_of(graph_)) waiting[epilogue.ends.back()].push_back(std::move(epilogue));
    while (!waiting.empty()) {
      auto entry = waiting.extract(waiting.begin());
      for (Epilogue& refused : claim_some(entry.key(), std::move(entry.mapped()))) {
        refused.ends.pop_back();
        NVF_ENSURE(!refused.ends.empty());
        waiting[refused.ends.back()].push_back(std::move(refused));
      }
    }
    std::vector<NodeId> norms = reductions_only_for_inputs();
    while (!make_segments(norms)) {
    }
  }

 private:
  /// The segment, unless it would read a tensor that a scatter has overwritten by then.
  std::optional<Segment> segment_for(NodeId anchor, std::span<const NodeId> inner,
                                     const std::vector<bool>& is_anchor) const {
    const std::optional<ProductWork> work = product_work(graph_, anchor, inner, is_anchor);
    if (!work) return std::nullopt;
    Segment segment = segment_of(graph_, anchor, *work);
    // A scatter's first access stands for the memory of its own base.
    for (const Access& access : std::span(segment.accesses).subspan(graph_[anchor].kind == NodeKind::Scatter ? 1 : 0)) {
      const auto scatter = overwritten_at_.find(access.node);
      if (!access.is_write && scatter != overwritten_at_.end() && scatter->second <= anchor) return std::nullopt;
    }
    return segment;
  }

  /// Gives `end` those products that share their input with the largest, if it can. Returns the rest.
  std::vector<Epilogue> claim_some(NodeId end, std::vector<Epilogue> epilogues) {
    const auto operand = [&](const Epilogue& each, size_t position) { return graph_[each.product].operands[position]; };
    const NodeId input =
        operand(*std::ranges::max_element(epilogues, {},
                                          [&](const Epilogue& each) { return graph_[operand(each, 1)].elements(); }),
                0);
    const auto others =
        std::ranges::stable_partition(epilogues, [&](const Epilogue& each) { return operand(each, 0) == input; });
    std::vector<NodeId> products;
    std::vector<NodeId> inside;
    for (const Epilogue& each : std::span(epilogues.begin(), others.begin())) {
      products.push_back(each.product);
      std::ranges::copy(each.before_end(), std::back_inserter(inside));
    }
    std::vector<bool> is_anchor = claims_.is_anchor;
    for (const NodeId id : inside) is_anchor[id] = false;
    is_anchor[end] = true;
    const auto is_taken = [&](NodeId id) { return is_taken_[id]; };
    if (is_taken(end) || std::ranges::any_of(inside, is_taken) || !segment_for(end, products, is_anchor))
      return epilogues;
    claims_.is_anchor = std::move(is_anchor);
    for (const NodeId id : inside) is_taken_[id] = true;
    is_taken_[end] = true;
    products_[end] = std::move(products);
    epilogues.erase(epilogues.begin(), others.begin());
    return epilogues;
  }

  /// The small reductions whose results go, by pointwise work and other such reductions, only into products' inputs.
  std::vector<NodeId> reductions_only_for_inputs() const {
    std::vector<bool> has_other_use(graph_.size());
    for (const Output& output : graph_.outputs) {
      if (output.node) has_other_use[*output.node] = true;
    }
    std::vector<NodeId> found;
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      const bool is_small =
          node.kind == NodeKind::Reduce && graph_[node.operands[0]].elements() <= fitted::kMostNormedInput;
      const bool passes =
          (is_small || is_pointwise(node)) && !node.has(Trait::EndsKernel) && !is_taken_[id] && !has_other_use[id];
      if (passes && is_small) found.push_back(id);
      for (size_t position = 0; const NodeId operand : node.operands) {
        if (!passes && (node.kind != NodeKind::Product || position++ > 0)) has_other_use[operand] = true;
      }
    }
    return found;
  }

  /// Marks `sources`, and what is computed from them up to the next products.
  std::vector<bool> following(std::span<const NodeId> sources) const {
    std::vector<bool> follows(graph_.size());
    for (const NodeId id : sources) follows[id] = true;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const auto is_marked = [&](NodeId operand) { return follows[operand]; };
      if (graph_[id].kind != NodeKind::Product && std::ranges::any_of(graph_[id].operands, is_marked))
        follows[id] = true;
    }
    return follows;
  }

  /// Makes every kernel's segment, with these reductions in their prologues. If one kernel cannot have them, this drops
  /// those that lead to it, and returns false.
  bool make_segments(std::vector<NodeId>& norms) {
    const std::vector<bool> is_in_prologue = following(norms);
    std::vector<bool> is_anchor = claims_.is_anchor;
    for (NodeId id = 0; id < graph_.size(); ++id) is_anchor[id] = is_anchor[id] && !is_in_prologue[id];
    std::map<NodeId, Segment> segments;
    for (const auto& [end, products] : products_) {
      std::vector<NodeId> inner = products;
      inner.insert(inner.end(), norms.begin(), norms.end());
      std::optional<Segment> segment = segment_for(end, inner, is_anchor);
      if (!segment) {
        drop_those_before(graph_[products[0]].operands[0], norms);
        return false;
      }
      segments.emplace(end, std::move(*segment));
    }
    claims_.is_anchor = std::move(is_anchor);
    claims_.segments.merge(segments);
    return true;
  }

  /// A reduction that has a kernel of its own needs those before it stored too, so all that lead to `input` go.
  void drop_those_before(NodeId input, std::vector<NodeId>& norms) const {
    const size_t dropped = std::erase_if(norms, [&](NodeId norm) -> bool { return following({&norm, 1})[input]; });
    NVF_ENSURE(dropped > 0);
  }

  const Graph& graph_;
  Claims& claims_;
  /// The nodes that some claim has for its anchor or its epilogue.
  std::vector<bool> is_taken_;
  /// The products of each anchor.
  std::map<NodeId, std::vector<NodeId>> products_;
  /// For each base, the first scatter into it.
  std::map<NodeId, NodeId> overwritten_at_;
};

}  // namespace

std::vector<bool> anchors_around_products(const Graph& graph) {
  std::vector<bool> is_anchor(graph.size());
  if (std::ranges::count(graph.nodes, NodeKind::Product, &Node::kind) == 0) return is_anchor;
  std::vector<bool> is_in_input(graph.size());
  for (const Epilogue& epilogue : epilogues_of(graph)) {
    is_anchor[epilogue.ends.back()] = true;
    is_in_input[graph[epilogue.product].operands[0]] = true;
  }
  // Every block would gather the whole input for itself, an element at a time.
  for (NodeId id = graph.size(); id-- > 0;) {
    if (!is_in_input[id]) continue;
    if (graph[id].kind == NodeKind::Gather) is_anchor[id] = true;
    if (!is_pointwise(graph[id]) && graph[id].kind != NodeKind::Reduce) continue;
    for (const NodeId operand : graph[id].operands) is_in_input[operand] = true;
  }
  return is_anchor;
}

void claim_products(const Graph& graph, Claims& claims) {
  if (std::ranges::count(graph.nodes, NodeKind::Product, &Node::kind) != 0) Claimer(graph, claims).run();
}

}  // namespace nvfuser
