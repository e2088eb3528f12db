#include <algorithm>
#include <map>

#include "explain/explain.h"
#include "graph/op_names.h"
#include "support/require.h"

namespace nvfuser {
namespace {

class Drawing {
 public:
  explicit Drawing(const Origins& origins) : origins_(origins), graph_(origins.graph) {}

  void add_step(size_t position, const std::string& title, bool is_kernel) {
    const std::vector<NodeId> nodes = origins_.nodes_of(position);
    const auto own_name = [&](NodeId id) { return fmt::format("step{}_{}", position, id); };
    const auto is_own = [&](NodeId id) { return std::ranges::binary_search(nodes, id); };
    const auto is_number = [&](NodeId id) { return graph_[id].kind == NodeKind::Constant && graph_[id].shape.empty(); };
    boxes_ +=
        fmt::format("  subgraph cluster_{0} {{\n    label=\"{0}: {1}\"; style=\"rounded,filled\"; fillcolor=\"{2}\";\n",
                    position, title, is_kernel ? "#dbeafe" : "#e5e7eb");
    for (const NodeId id : nodes) {
      const Node& node = graph_[id];
      const bool is_anchor = std::ranges::any_of(origins_.segments[position], [&](const Segment& segment) {
        return std::ranges::count(segment.anchors, id, &Anchor::node) != 0;
      });
      if (!is_anchor && (is_number(id) || node.kind == NodeKind::Argument)) continue;
      std::string label =
          node.kind == NodeKind::Constant ? toString(node.as<attributes::Constant>().value) : op_name_of(node);
      for (const NodeId operand : node.operands) {
        if (is_number(operand)) {
          if (is_kernel) label += " " + toString(graph_[operand].as<attributes::Constant>().value);
        } else if (is_own(operand) && graph_[operand].kind != NodeKind::Argument) {
          add_edge(own_name(operand), own_name(id), operand, false);
        } else if (graph_[operand].elements() > 0) {
          add_edge(source_of(operand), own_name(id), operand, true);
        }
      }
      boxes_ += fmt::format("    {} [label=\"{}\"];\n", own_name(id), label);
      if (is_anchor) stored_.emplace(id, own_name(id));
    }
    boxes_ += "  }\n";
  }

  std::string finish() && {
    for (int position = 0; const Output& output : graph_.outputs) {
      const std::string name =
          output.destination ? terminal("update", output.destination->argument) : terminal("output", position++);
      if (!output.node) {
        edges_ += fmt::format("  {} -> {} [label=\" view {}\", style=dashed];\n", terminal("input", output.argument),
                              name, output.shape);
      } else if (graph_[*output.node].elements() > 0) {
        add_edge(source_of(*output.node), name, *output.node, true);
      }
    }
    for (const auto& [name, label] : terminals_)
      boxes_ += fmt::format("  {} [label=\"{}\", shape=box];\n", name, label);
    return fmt::format(
        "digraph fusion {{\n  graph [fontname=Helvetica, fontsize=11, labeljust=l, ranksep=0.25];\n"
        "  node [fontname=Helvetica, fontsize=11, style=filled, fillcolor=white, height=0.3];\n"
        "  edge [fontname=Helvetica, fontsize=9];\n{}{}}}\n",
        boxes_, edges_);
  }

 private:
  std::string terminal(std::string_view role, int position) {
    const auto label = fmt::format("{} {}", role == "update" ? "written over input" : role, position);
    return terminals_.emplace(fmt::format("{}{}", role, position), label).first->first;
  }

  std::string source_of(NodeId id) {
    const Node& node = graph_[id];
    const auto found = stored_.find(node.kind == NodeKind::Result ? node.operands[0] : id);
    return found == stored_.end() ? terminal("input", node.argument) : found->second;
  }

  /// The edges that go through memory are bold.
  void add_edge(const std::string& from, const std::string& to, NodeId value, bool is_stored) {
    edges_ += fmt::format("  {} -> {} [label=\" {}{}\"{}];\n", from, to, graph_[value].dtype, graph_[value].shape,
                          is_stored ? ", style=bold" : "");
  }

  const Origins& origins_;
  const Graph& graph_;
  std::map<NodeId, std::string> stored_;
  std::map<std::string, std::string> terminals_;
  std::string boxes_;
  std::string edges_;
};

}  // namespace

std::string draw(const Program& program) {
  NVF_ENSURE(program.origins);
  Drawing drawing(*program.origins);
  for (size_t position = 0; const Program::Step& step : program.steps) {
    if (!step.runs_something()) continue;
    const bool is_kernel = step.kernel >= 0;
    drawing.add_step(position++, is_kernel ? program.kernels[step.kernel].printed.name : "library call", is_kernel);
  }
  return std::move(drawing).finish();
}

}  // namespace nvfuser
