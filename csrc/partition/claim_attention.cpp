#include <algorithm>
#include <ranges>
#include <set>

#include "graph/views.h"
#include "partition/attention.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// The dot products, the maximum, the sum of the exponentials and the weighted sum.
constexpr size_t kMostReductions = 4;

/// What the pointwise work under a node reaches.
struct Sources {
  /// The largest sum of products.
  NodeId dot = -1;
  /// The largest of those under an exponential.
  NodeId raised_dot = -1;
};

std::vector<Sources> sources_of(const Graph& graph) {
  const auto larger = [&](NodeId a, NodeId b) {
    const auto terms = [&](NodeId sum) { return sum < 0 ? 0 : graph[graph[sum].operands[0]].elements(); };
    return terms(b) > terms(a) ? b : a;
  };
  std::vector<Sources> sources(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.reduces_by("sum") && graph[node.operands[0]].computes("mul")) sources[id].dot = id;
    if (node.is_always_anchor() || node.has(Trait::EndsKernel)) continue;
    for (const NodeId operand : node.operands) {
      sources[id] = {larger(sources[id].dot, sources[operand].dot),
                     larger(sources[id].raised_dot, sources[operand].raised_dot)};
    }
    if (node.computes("exp")) sources[id].raised_dot = sources[id].dot;
  }
  return sources;
}

Segment segment_for(const Attention& attention, std::vector<NodeId> inner) {
  Segment segment = attention.space;
  Substitution reduced;
  for (const auto& [symbol, extent] :
       {std::pair(Attention::kKey, attention.keys), std::pair(Attention::kDepth, attention.depth)}) {
    reduced.emplace_back(symbol, Index::counter(Symbol::coordinate(segment.axes.size(), Segment::kAxisPrefix), extent));
    segment.axes.push_back({extent, true});
  }
  for (ValueId id = 0; const Flow& value : attention.flow.values) {
    if (!attention.is_reduction(id++) && value.kind == FlowKind::Load)
      segment.accesses.push_back({value.node, value.index.substitute(reduced), false});
  }
  segment.accesses.push_back({segment.anchors[0].node, attention.flow.writes[0].offset, true});
  segment.size = attention.flow.size();
  segment.form = Form::Attention;
  segment.inner = std::move(inner);
  return segment;
}

class Claimer {
 public:
  Claimer(const Graph& graph, Claims& claims)
      : graph_(graph), claims_(claims), users_(graph.size()), is_needed_(graph.size()) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId operand : graph[id].operands) users_[operand].push_back(id);
    }
    for (const Output& output : graph.outputs) {
      if (output.node) is_needed_[*output.node] = true;
    }
  }

  void claim(NodeId dot, NodeId weighted) {
    for (const NodeId anchor : possible_ends(weighted)) {
      if (claim_up_to(anchor, dot, weighted)) return;
    }
  }

 private:
  /// What a claimed kernel reads or writes must stay in memory.
  void reserve(const Segment& segment) {
    for (const Access& access : segment.accesses) is_needed_[access.node] = true;
  }

  /// The nodes that are made from the weighted sum one element at a time, the best to store first.
  std::vector<NodeId> possible_ends(NodeId weighted) const {
    std::vector<NodeId> chain{weighted};
    const auto must_be_stored = [&](NodeId id) { return is_needed_[id] || (id != weighted && claims_.is_anchor[id]); };
    while (!must_be_stored(chain.back()) && users_[chain.back()].size() == 1) {
      const NodeId next = users_[chain.back()][0];
      const Node& node = graph_[next];
      const bool is_pointwise = node.op() || node.kind == NodeKind::Cast || is_plain_view(node);
      if (!is_pointwise || node.runs_last() || node.elements() != graph_[weighted].elements()) break;
      if (claims_.taken.contains(next)) break;
      chain.push_back(next);
    }
    std::ranges::reverse(chain);
    std::ranges::stable_sort(chain, {}, [&](NodeId id) { return must_be_stored(id) ? 0 : graph_[id].bytes(); });
    return chain;
  }

  /// The products of the dot and all that follows from them before the anchor, unless anything else needs some of it.
  std::optional<std::set<NodeId>> nodes_within(NodeId dot, NodeId anchor) const {
    std::set<NodeId> within{graph_[dot].operands[0]};
    // The set grows as it is walked, since users follow their operands.
    for (const NodeId id : within) {
      const Node& node = graph_[id];
      if (id > anchor || is_needed_[id] || claims_.taken.contains(id) || node.has(Trait::EndsKernel))
        return std::nullopt;
      if (node.is_always_anchor() && node.kind != NodeKind::Reduce) return std::nullopt;
      within.insert(users_[id].begin(), users_[id].end());
      within.erase(anchor);
    }
    return within;
  }

  /// The kernel runs in its anchor's place, by when a scatter may have overwritten what its first reduction reads.
  bool reads_overwritten(const Segment& segment) const {
    return std::ranges::any_of(segment.accesses, [&](const Access& access) {
      return std::ranges::any_of(users_[access.node], [&](NodeId user) {
        return user < segment.anchors[0].node && graph_[user].kind == NodeKind::Scatter &&
               graph_[user].operands[0] == access.node;
      });
    });
  }

  bool claim_up_to(NodeId anchor, NodeId dot, NodeId weighted) {
    const std::optional<std::set<NodeId>> within = nodes_within(dot, anchor);
    if (!within || claims_.taken.contains(anchor)) return false;
    std::vector<NodeId> inner{dot, weighted};
    std::vector<bool> is_anchor = claims_.is_anchor;
    for (const NodeId id : *within) {
      is_anchor[id] = false;
      if (graph_[id].kind == NodeKind::Reduce && id != dot && id != weighted) inner.push_back(id);
    }
    if (inner.size() > kMostReductions) return false;
    is_anchor[anchor] = true;
    const std::optional<Attention> attention = match_attention(graph_, anchor, inner, is_anchor);
    if (!attention) return false;
    Segment segment = segment_for(*attention, std::move(inner));
    if (reads_overwritten(segment)) return false;
    reserve(segment);
    claims_.is_anchor = std::move(is_anchor);
    claims_.taken.insert(within->begin(), within->end());
    claims_.taken.insert(anchor);
    claims_.segments.emplace(anchor, std::move(segment));
    return true;
  }

  const Graph& graph_;
  Claims& claims_;
  std::vector<std::vector<NodeId>> users_;
  std::vector<bool> is_needed_;
};

}  // namespace

void claim_attention(const Graph& graph, Claims& claims) {
  const std::vector<Sources> sources = sources_of(graph);
  std::optional<Claimer> claimer;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeId dot = sources[id].dot == id ? sources[graph[id].operands[0]].raised_dot : -1;
    if (dot < 0) continue;
    if (!claimer) claimer.emplace(graph, claims);
    claimer->claim(dot, id);
  }
}

void settle_attention(const Graph& graph, Claims& claims) {
  for (auto& [anchor, segment] : claims.segments) {
    if (segment.form != Form::Attention) continue;
    const std::optional<Attention> attention = match_attention(graph, anchor, segment.inner, claims.is_anchor);
    NVF_ENSURE(attention);
    segment = segment_for(*attention, segment.inner);
  }
}

}  // namespace nvfuser
