#pragma once

// These describe a program for people.

#include "partition/segment.h"
#include "runtime/program.h"

namespace nvfuser {

/// What a program was made from. A launch plan that is cached does without it.
struct Origins {
  Graph graph;
  /// There is a list for each kernel or library call, in order. The segment of a kernel which is scheduled by hand has
  /// no axes.
  std::vector<std::vector<Segment>> segments;
  bool is_by_hand = false;

  /// All that a step computes, operands first. A cheap value is in every step that uses it.
  std::vector<NodeId> nodes_of(size_t step) const;
};

/// Each step with its plan, launch and bytes; and if the program has its origins, its ops and why it stands alone.
std::string explain(const Program& program);

/// The graph in Graphviz's language, with a cluster for each step. The program must have its origins.
std::string draw(const Program& program);

}  // namespace nvfuser
