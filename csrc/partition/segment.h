#pragma once

#include <variant>

#include "graph/dataflow.h"

namespace nvfuser {

struct Axis {
  int64_t extent;
  bool is_reduced;
  /// Unless it is 0, all of the axis lies within one thread's vector, where its elements are this far apart.
  int64_t vector_step = 0;
};

struct Access {
  NodeId node;
  Index offset;
  bool is_write;
};

/// How a kernel goes about its work. Each form has a workload, a plan and a lowering of its own.
enum class Form : uint8_t {
  /// Threads sweep a matrix of rows and columns. Only such segments merge.
  Sweeps,
  /// Warps stream weights through the tensor cores, for products of few rows. See partition/products.h.
  Product,
  /// Warpgroups multiply tiles of large matrices by `wgmma`. See partition/matmul_claims.h.
  Matmul,
  /// Warps sweep the keys with an online softmax, for attention of few queries. See partition/attention.h.
  Attention,
};

/// The anchors of one kernel, in one iteration space. Each covers either all the axes or just the
/// parallel ones, and reads the others only at their own coordinates. One that reduces nothing may also leave out axes
/// that lie within a vector.
struct Segment {
  static constexpr char kAxisPrefix = 'a';

  /// Indices name them by `Symbol::coordinate(position, kAxisPrefix)`.
  std::vector<Axis> axes;
  /// Producers come first.
  std::vector<Anchor> anchors;
  std::vector<Access> accesses;
  /// How many scalar operations it holds, at most.
  int64_t size = 0;
  Form form = Form::Sweeps;
  /// In the other forms, these are the reductions that it computes for itself, though they are not its anchors.
  std::vector<NodeId> inner;
  /// Those of such a form may share a launch if this is set, and equal.
  std::optional<size_t> siblings;

  /// The axis that an atom stands for, if it does.
  static std::optional<size_t> axis_of(const Atom& atom);
  /// How many neighbours must be in one vector.
  int64_t least_vector_width() const;
  /// A library call is no kernel: its one anchor is the call, and its accesses have no offsets.
  bool is_library_call(const Graph& graph) const { return graph[anchors[0].node].kind == NodeKind::Library; }
};

Segment segment_of(const Graph& graph, NodeId anchor, const std::vector<bool>& is_anchor);

/// Splits axes wherever that turns a division or a remainder in the accesses into an axis.
void split_for_reshapes(Segment& segment);

enum class Obstacle : uint8_t {
  LibraryCall,
  /// One has a form of its own, which has taken all the work that it can.
  OwnForm,
  Scatter,
  WriteBack,
  ScanAndReduction,
  /// One combines neighbours within a vector, which the other's work would not keep together.
  UnlikeVectors,
  UnlikePartials,
  TooManyOps,
  TooManyTensors,
  UnlikeSpaces,
  SegmentSet,
  /// One reads an element that the other writes at different coordinates.
  OthersResults,
};

/// The one segment that does the work of both, if their iteration spaces can be laid over each other.
std::variant<Segment, Obstacle> merge(const Graph& graph, const Segment& first, const Segment& second);

}  // namespace nvfuser
