#include "explain/explain.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "graph/op_names.h"
#include "partition/obstacles.h"
#include "support/counted.h"

namespace nvfuser {
namespace {

/// Prints three digits, in the largest of `units` that the value has one of. Each unit is 1000 of the one before.
std::string scaled(double amount, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; amount >= 999.5 && unit + 1 != units.end(); ++unit) amount /= 1000;
  return amount >= 999.5 ? fmt::format("{:.0f} {}", amount, *unit) : fmt::format("{:.3g} {}", amount, *unit);
}

std::string in_bytes(int64_t bytes) { return scaled(static_cast<double>(bytes), {"B", "kB", "MB", "GB", "TB"}); }

std::string traffic_of(const Program::Bytes& bytes, int64_t bytes_per_second) {
  const int64_t moved = bytes.read + bytes.read_again + bytes.written;
  std::string text = fmt::format("moves {} (reads {}", in_bytes(moved), in_bytes(bytes.read));
  if (bytes.read_again > 0) text += fmt::format(" and {} again", in_bytes(bytes.read_again));
  text += fmt::format(", writes {}), where the fewest possible is {}", in_bytes(bytes.written), in_bytes(bytes.needed));
  if (bytes_per_second == 0) return text;
  const double nanoseconds = 1e9 * static_cast<double>(moved) / static_cast<double>(bytes_per_second);
  return text + fmt::format("; that takes {} at {}/s", scaled(std::ceil(nanoseconds), {"ns", "us", "ms", "s"}),
                            in_bytes(bytes_per_second));
}

std::string launch_of(const Program::Kernel& kernel) {
  const kir::LaunchShape& launch = kernel.printed.launch;
  std::string text = fmt::format(
      "grid {}, {} threads in a block, {}, {} bytes of shared memory", fmt::join(launch.grid, " x "), launch.threads,
      launch.cluster > 1 ? fmt::format("clusters of {} blocks", launch.cluster) : "no clusters",
      kernel.printed.shared_bytes);
  const Binary& binary = kernel.compiled->binary;
  if (binary.registers > 0)
    text += fmt::format(", {} registers, {} bytes spilled", binary.registers, binary.spill_bytes);
  return text;
}

std::string ops_of(const Origins& origins, size_t step) {
  std::vector<std::pair<std::string, int>> counts;
  for (const NodeId id : origins.nodes_of(step)) {
    const Node& node = origins.graph[id];
    if (node.kind == NodeKind::Constant || node.kind == NodeKind::Argument) continue;
    const std::string name = op_name_of(node);
    auto found = std::ranges::find(counts, name, &std::pair<std::string, int>::first);
    if (found == counts.end()) found = counts.emplace(found, name, 0);
    ++found->second;
  }
  if (counts.size() > 1) std::erase_if(counts, [](const auto& each) { return each.first == "copy"; });
  std::vector<std::string> words;
  words.reserve(counts.size());
  for (const auto& [name, count] : counts) words.push_back(count == 1 ? name : fmt::format("{} x{}", name, count));
  return fmt::format("ops: {}", fmt::join(words, ", "));
}

std::string why_alone(const Origins& origins, size_t position) {
  if (origins.is_by_hand)
    return fmt::format("not fused with {}: the schedule leaves this to a later kernel", position - 1);
  return why_apart(origins.graph, origins.segments, position);
}

void add_nodes_of(const Graph& graph, const Segment& segment, bool is_by_hand, std::set<NodeId>& nodes) {
  std::vector<NodeId> pending;
  for (const Anchor& anchor : segment.anchors) {
    if (nodes.insert(anchor.node).second) pending.push_back(anchor.node);
  }
  while (!pending.empty()) {
    const Node& node = graph[pending.back()];
    pending.pop_back();
    for (const NodeId operand : node.operands) {
      // A planned kernel's own reductions are among its anchors.
      const NodeKind kind = graph[operand].kind;
      const bool is_inner = is_by_hand || std::ranges::count(segment.inner, operand) != 0;
      const bool is_in_memory = kind == NodeKind::Input || (graph[operand].is_always_anchor() && !is_inner) ||
                                std::ranges::count(segment.accesses, operand, &Access::node) != 0;
      if (!is_in_memory && nodes.insert(operand).second) pending.push_back(operand);
    }
  }
}

}  // namespace

std::vector<NodeId> Origins::nodes_of(size_t step) const {
  std::set<NodeId> nodes;
  for (const Segment& segment : segments[step]) add_nodes_of(graph, segment, is_by_hand, nodes);
  return {nodes.begin(), nodes.end()};
}

std::string explain(const Program& program) {
  const Origins* origins = program.origins.get();
  std::string text;
  Program::Bytes total;
  size_t position = 0;
  for (const Program::Step& step : program.steps) {
    if (!step.runs_something()) continue;
    std::vector<std::string> lines;
    if (step.call >= 0) {
      lines = {fmt::format("{}, a library call", program.calls[step.call].name),
               fmt::format("takes {} and gives {}; torch may move more", in_bytes(step.bytes.read),
                           in_bytes(step.bytes.written))};
      if (const std::string_view reason = program.calls[step.call].reason; !reason.empty())
        lines.push_back(fmt::format("not generated: {}", reason));
    } else {
      const Program::Kernel& kernel = program.kernels[step.kernel];
      lines = {kernel.printed.name, kernel.description, launch_of(kernel),
               traffic_of(step.bytes, program.bytes_per_second)};
      if (origins) lines.insert(lines.begin() + 1, ops_of(*origins, position));
      total += step.bytes;
    }
    if (origins && position > 0) lines.push_back(why_alone(*origins, position));
    text += fmt::format("\n{}: {}", position++, fmt::join(lines, "\n  "));
  }
  if (program.kernels.size() > 1)
    text += fmt::format("\nIn all its kernels it {}", traffic_of(total, program.bytes_per_second));
  const std::string calls = program.calls.empty() ? "" : " and " + counted(program.calls.size(), "library call");
  return counted(program.kernels.size(), "kernel") + calls + text;
}

}  // namespace nvfuser
