#include "partition/matmul_claims.h"

#include <algorithm>

#include "partition/matmul_space.h"
#include "partition/matmul_work.h"
#include "support/require.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

std::set<int32_t> kernels_in(const Graph& graph) {
  std::set<int32_t> kernels;
  for (const Node& node : graph.nodes) {
    if (node.matmul_kernel >= 0) kernels.insert(node.matmul_kernel);
  }
  return kernels;
}

/// The check of an index is a call, and any call makes ptxas wait for each `wgmma` in turn.
bool suits_epilogue(const MatmulWork& work) {
  return work.flow.size() <= fitted::kMostEpilogueValues * work.width &&
         std::ranges::count(work.flow.values, FlowKind::CheckedIndex, &Flow::kind) == 0;
}

}  // namespace

int64_t gather_epilogue(Graph& graph, int32_t kernel, const std::vector<bool>& is_anchor) {
  const std::vector<bool> all(graph.size(), true);
  std::vector<Standing> standings = standings_towards(graph, kernel);
  int64_t taken = 0;
  // The kernel runs at one place in the order, so it cannot have anchors on both sides of a write in place.
  for (NodeId id = anchors_of_matmul(graph, kernel)[0]; id < graph.size() && graph[id].kind != NodeKind::Scatter;
       ++id) {
    Node& node = graph.nodes[id];
    const bool reduces = node.kind == NodeKind::Reduce || node.kind == NodeKind::Partial;
    const NodeId evaluated = reduces ? node.operands[0] : id;
    if (!is_anchor[id] || node.matmul_kernel >= 0 || standings[evaluated] != Standing::Inside ||
        (reduces && graph[evaluated].has(Trait::EndsKernel)))
      continue;
    node.matmul_kernel = kernel;
    const std::optional<MatmulWork> work = matmul_work(graph, kernel, is_anchor, all);
    if (work && suits_epilogue(*work)) {
      standings = standings_towards(graph, kernel);
      ++taken;
    } else {
      node.matmul_kernel = -1;
    }
  }
  return taken;
}

void claim_matmuls(const Graph& graph, Claims& claims) {
  for (const int32_t kernel : kernels_in(graph)) {
    const std::vector<Standing> standings = standings_towards(graph, kernel);
    std::vector<bool> is_wanted_outside(graph.size());
    for (const Output& output : graph.outputs) {
      if (output.node) is_wanted_outside[*output.node] = true;
    }
    for (NodeId id = graph.size(); id-- > 0;) {
      const bool is_own = graph[id].matmul_kernel == kernel;
      if (standings[id] == Standing::Inside) {
        claims.taken.insert(id);
        claims.is_anchor[id] = is_own || (claims.is_anchor[id] && is_wanted_outside[id]);
        if (is_own || !is_wanted_outside[id]) continue;
      }
      for (const NodeId operand : graph[id].operands) is_wanted_outside[operand] = true;
    }
  }
}

void settle_matmuls(const Graph& graph, Claims& claims) {
  for (const int32_t kernel : kernels_in(graph)) {
    const std::optional<MatmulWork> work = matmul_work(graph, kernel, claims.is_anchor, claims.is_anchor);
    NVF_ENSURE(work);
    Segment segment = segment_of(graph, *work);
    const NodeId first = segment.anchors[0].node;
    claims.segments.emplace(first, std::move(segment));
  }
}

}  // namespace nvfuser
