#include "partition/bundles.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "target/thresholds.h"

namespace nvfuser {
namespace {

/// A piece of memory: a node's own, or from -1 down, an argument's.
using Memory = int64_t;

Memory memory_of_argument(int argument) { return -1 - argument; }

/// Segments that agree in it are likely to have the same text. It is absent for one that keeps a launch to itself.
std::optional<size_t> likeness_of(const Graph& graph, const Segment& segment, bool counts_launches) {
  if (segment.form != Form::Sweeps) return segment.siblings;
  const bool reduces = std::ranges::any_of(segment.axes, &Axis::is_reduced);
  const bool is_one_run = !reduces || std::ranges::all_of(segment.axes, &Axis::is_reduced);
  if (counts_launches && elements_of(segment) <= fitted::kMostInUnlikeTask) return 0;
  size_t seed = hash_range(segment.size, std::array{reduces, is_one_run, segment.axes.empty()});
  int64_t element_bytes = 0;
  for (const Access& access : segment.accesses) {
    const Node& node = graph[access.node];
    seed = hash_range(seed, std::array<int64_t, 2>{static_cast<int64_t>(node.dtype), access.is_write});
    element_bytes += access.offset.is_constant() ? 0 : dataTypeSize(node.dtype);
  }
  for (const Anchor& anchor : segment.anchors)
    seed = hash_combine(seed, std::hash<std::string_view>()(name_of(graph[anchor.node])));
  const int64_t most = is_one_run ? fitted::kMostBundledRunBytes : fitted::kMostBundledBytes;
  return elements_of(segment) <= most / std::max<int64_t>(element_bytes, 1) ? std::optional(seed) : std::nullopt;
}

class Bundler {
 public:
  Bundler(const Graph& graph, const Partition& parts)
      : graph_(graph),
        parts_(parts),
        counts_launches_(std::ranges::count(parts.segments, Form::Product, &Segment::form) != 0) {
    for (const Output& output : graph.outputs) {
      if (output.node) outputs_.insert(memory_of(*output.node));
      if (!output.destination) continue;
      const Memory updated = memory_of_argument(output.destination->argument);
      for (const int other : output.destination->sharing) {
        overlaps_.emplace(updated, memory_of_argument(other));
        overlaps_.emplace(memory_of_argument(other), updated);
      }
    }
  }

  std::vector<Bundle> run() && {
    for (size_t position = 0; const Segment& segment : parts_.segments) {
      const bool is_call = segment.is_library_call(graph_);
      const std::optional<size_t> likeness = is_call ? std::nullopt : likeness_of(graph_, segment, counts_launches_);
      size_t chosen = bundles_.size();
      if (likeness) {
        std::set<size_t>& alike = by_likeness_[*likeness];
        alike.insert(chosen);
        chosen = *alike.lower_bound(earliest_for(segment));
        if (chosen != bundles_.size()) alike.erase(bundles_.size());
      }
      if (chosen == bundles_.size()) bundles_.emplace_back();
      bundles_[chosen].push_back(position++);
      enter(segment, chosen);
      // A library call may yet refuse its operands, so no write in place may come before it.
      if (is_call) by_likeness_.clear();
    }
    return std::move(bundles_);
  }

 private:
  /// Each is the first bundle that follows every such access so far.
  struct Accesses {
    size_t after_writes = 0;
    size_t after_all = 0;
  };

  Memory memory_of(NodeId id) const {
    while (graph_[id].kind == NodeKind::Scatter) id = graph_[id].operands[0];
    return graph_[id].argument >= 0 ? memory_of_argument(graph_[id].argument) : id;
  }

  bool is_large_intermediate(Memory memory) const {
    const auto id = static_cast<NodeId>(memory);
    return memory >= 0 && parts_.is_stored[id] && !outputs_.contains(memory) &&
           graph_[id].bytes() > fitted::kMostBundledIntermediateBytes;
  }

  size_t earliest_for(const Segment& segment) {
    size_t earliest = 0;
    for (const Access& access : segment.accesses) {
      const Memory memory = memory_of(access.node);
      earliest = std::max(earliest, access.is_write ? accesses_[memory].after_all : accesses_[memory].after_writes);
      // Allocating sooner must not raise the peak of memory by much.
      if (access.is_write && memory >= 0 && parts_.is_stored[access.node])
        earliest = std::max(earliest, is_large_intermediate(memory) ? bundles_.size() : latest_with_intermediate_);
    }
    return earliest;
  }

  void enter(const Segment& segment, size_t bundle) {
    const auto note = [&](Memory memory, bool is_write) {
      Accesses& accesses = accesses_[memory];
      accesses.after_all = std::max(accesses.after_all, bundle + 1);
      if (is_write) accesses.after_writes = std::max(accesses.after_writes, bundle + 1);
    };
    for (const Access& access : segment.accesses) {
      const Memory memory = memory_of(access.node);
      note(memory, access.is_write);
      if (is_large_intermediate(memory)) latest_with_intermediate_ = std::max(latest_with_intermediate_, bundle);
      for (auto [at, end] = overlaps_.equal_range(memory); at != end; ++at) note(at->second, access.is_write);
    }
  }

  const Graph& graph_;
  const Partition& parts_;
  /// Between products of few rows each launch leaves memory idle, which is worth the time to compile unlike tasks
  /// together.
  bool counts_launches_;
  std::set<Memory> outputs_;
  /// Pairs of arguments that have elements in common, of which one is updated.
  std::multimap<Memory, Memory> overlaps_;
  std::map<Memory, Accesses> accesses_;
  std::map<size_t, std::set<size_t>> by_likeness_;
  size_t latest_with_intermediate_ = 0;
  std::vector<Bundle> bundles_;
};

}  // namespace

int64_t elements_of(const Segment& segment) {
  int64_t elements = 1;
  for (const Axis& axis : segment.axes) elements *= axis.extent;
  return elements;
}

std::vector<Bundle> bundle_segments(const Graph& graph, const Partition& parts) {
  if (parts.segments.size() == 1) return {{0}};
  return Bundler(graph, parts).run();
}

}  // namespace nvfuser
