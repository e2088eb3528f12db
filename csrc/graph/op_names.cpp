#include "graph/op_names.h"

#include <algorithm>
#include <ranges>

#include "support/require.h"

namespace nvfuser {
namespace {

struct Mention {
  std::string name;
  bool is_commonplace;
};

/// Whether it does more than load, move or convert elements. A cat and a pad count, since they choose.
bool is_worth_naming(const Node& node) {
  if (node.kind == NodeKind::Position) return true;
  if (node.operands.empty() || node.kind == NodeKind::Cast || node.maps().size() == 1) return false;
  return !node.op() || node.op()->result != Result::Moved;
}

}  // namespace

std::string op_name_of(const Node& node) {
  switch (node.kind) {
    case NodeKind::Elementwise:
      return std::string(node.op()->shown_as);
    case NodeKind::Reduce:
    case NodeKind::Partial:
    case NodeKind::VectorReduce:
      return std::string(node.reduction().op->name);
    case NodeKind::Scan:
      return std::string(node.reduction().op->scan_name);
    case NodeKind::Position:
      return "iota";
    case NodeKind::View:
      if (node.operands.size() == 1) return "view";
      return node.maps().back().coordinates.empty() ? "pad" : "cat";
    case NodeKind::Scatter: {
      const ReductionOp* combiner = node.as<attributes::Scatter>().combiner;
      return combiner ? fmt::format("scatter_{}", combiner->combiner().name) : "scatter";
    }
    case NodeKind::Placed:
      return "place";
    case NodeKind::Library:
      return node.as<attributes::Library>().op->name;
    default:
      return std::string(name_of(node));
  }
}

std::string kernel_name(std::string_view kind, const Graph& graph, std::vector<NodeId> nodes) {
  constexpr size_t kMostOps = 5;
  std::ranges::sort(nodes);
  std::vector<Mention> ops;
  // Arithmetic on integers is usually for indices, so it names a kernel only if nothing else does.
  for (const bool takes_all : {false, true}) {
    for (const NodeId id : nodes) {
      const Node& node = graph[id];
      if (!is_worth_naming(node)) continue;
      Mention op{op_name_of(node), node.has(Trait::Commonplace)};
      const bool is_indexing =
          kindOf(node.dtype) <= TypeKind::Integer && (op.is_commonplace || node.kind == NodeKind::Position);
      if ((takes_all || !is_indexing) && std::ranges::count(ops, op.name, &Mention::name) == 0)
        ops.push_back(std::move(op));
    }
    if (!ops.empty()) break;
  }
  if (ops.size() > kMostOps && !std::ranges::all_of(ops, &Mention::is_commonplace))
    std::erase_if(ops, std::mem_fn(&Mention::is_commonplace));
  std::string name = fmt::format("nvfuser_{}", kind);
  for (const Mention& op : ops | std::views::take(kMostOps)) name.append(1, '_').append(op.name);
  return ops.empty() ? name + "_copy" : name;
}

}  // namespace nvfuser
