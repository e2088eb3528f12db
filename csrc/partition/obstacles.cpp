#include "partition/obstacles.h"

#include <algorithm>

#include "support/require.h"

namespace nvfuser {
namespace {

/// A tensor that both touch; if `must_be_written`, one that `first` writes.
std::optional<NodeId> shared_tensor(const Segment& first, const Segment& second, bool must_be_written) {
  for (const Access& access : first.accesses) {
    if ((access.is_write || !must_be_written) && std::ranges::count(second.accesses, access.node, &Access::node) != 0)
      return access.node;
  }
  return std::nullopt;
}

std::string space_of(const Segment& segment) {
  std::vector<std::string> axes;
  for (const Axis& axis : segment.axes)
    axes.push_back(fmt::format("{}{}", axis.is_reduced ? "reduced " : "", axis.extent));
  return fmt::format("[{}]", fmt::join(axes, ", "));
}

std::string in_words(Obstacle obstacle, const Graph& graph, const Segment& first, const Segment& second) {
  switch (obstacle) {
    case Obstacle::LibraryCall:
      return "nothing fuses with a library call";
    case Obstacle::OwnForm:
      return "a product or attention takes in only the work on its own operands and results";
    case Obstacle::Scatter:
      return "a scatter writes only some elements of its result, so at most reductions of other tensors share its "
             "kernel";
    case Obstacle::WriteBack:
      return "an input that is updated in place may be overwritten only after every read of it";
    case Obstacle::ScanAndReduction:
      return "a scan shares no kernel with a reduction or another scan";
    case Obstacle::UnlikeVectors:
      return "one quantises or packs neighbours along an axis that the other's vectors cannot follow";
    case Obstacle::UnlikePartials:
      return "they keep partial sums in different numbers of blocks";
    case Obstacle::TooManyOps:
      return "together they have so many ops that compiling would cost more than a launch";
    case Obstacle::TooManyTensors:
      return "together they touch more tensors than one kernel may";
    case Obstacle::SegmentSet:
      return "segment_set asks for a cut here";
    case Obstacle::UnlikeSpaces:
    case Obstacle::OthersResults:
      break;
  }
  const std::optional<NodeId> passed = shared_tensor(first, second, true);
  if (passed && graph[*passed].kind == NodeKind::Partial)
    return "it combines the partial sums of all that one's blocks";
  if (obstacle == Obstacle::OthersResults && passed) {
    return fmt::format("it reads elements of that one's {}{} that other threads compute", graph[*passed].dtype,
                       graph[*passed].shape);
  }
  if (space_of(first) == space_of(second))
    return fmt::format("both have the axes {}, but walk the tensor that they share in different ways", space_of(first));
  return fmt::format("its axes {} cannot be laid over that one's {}", space_of(second), space_of(first));
}

}  // namespace

std::string why_apart(const Graph& graph, std::span<const std::vector<Segment>> steps, size_t position) {
  const Segment& own = steps[position][0];
  const auto sharer_in = [&](size_t step) {
    return std::ranges::find_if(steps[step],
                                [&](const Segment& each) { return shared_tensor(each, own, false).has_value(); });
  };
  size_t other = position;
  while (other > 0 && sharer_in(other - 1) == steps[other - 1].end()) --other;
  const bool shares_tensor = other > 0;
  other = (shares_tensor ? other : position) - 1;
  const Segment& neighbour = shares_tensor ? *sharer_in(other) : steps[other][0];

  const std::variant<Segment, Obstacle> merged = merge(graph, neighbour, own);
  const Obstacle* obstacle = std::get_if<Obstacle>(&merged);
  std::string reason = "they could be, but the greedy search did not try this pair";
  if (!shares_tensor && !(obstacle && *obstacle == Obstacle::LibraryCall)) {
    reason = "they share no tensor, so no bytes would be saved";
  } else if (obstacle) {
    reason = in_words(*obstacle, graph, neighbour, own);
  }
  return fmt::format("not fused with {}: {}", other, reason);
}

}  // namespace nvfuser
