#pragma once

// Values as functions of indices. Asking for a node at some coordinates asks for its operands at theirs,
// down to memory; views vanish on the way, and what is left is scalar arithmetic.

#include "graph/graph.h"

namespace nvfuser {

using ValueId = int32_t;

/// It stands for the block's number in the offset of a Partial.
constexpr Symbol kBlockSymbol = "block";

enum class FlowKind : uint8_t {
  Leaf,          // the node's constant or scalar argument
  Load,          // the node's element at `index`, where `when` holds
  Position,      // `index` itself
  Apply,         // the node's op, or its cast
  Choose,        // the first operand where `when` holds, else the second
  CheckedIndex,  // the operand, which must be in the range of the symbol `index` where `when` holds
  Reduce,        // the operand combined by the node's op over the reduced axes
  Scan,          // its running combination along them
  Partial,       // the operand combined over those of the parallel axes' elements that one block takes
  VectorReduce,  // the operand combined over some neighbours in a vector
};

struct Flow {
  FlowKind kind;
  DataType dtype;
  NodeId node;
  std::vector<ValueId> operands;
  Index index;
  Condition when;
  /// The CheckedIndex values whose symbols `index` and `when` mention.
  std::vector<ValueId> gathered;
  /// A Load keeps the coordinates that its strides turned into `index`. In a workload only one that has a PieceTable
  /// has any: its position along the cat, and then what the pieces' terms multiply.
  std::vector<Index> coordinates;
  /// How many elements a VectorReduce combines.
  int64_t neighbours = 1;

  /// Whether its index, its condition or its coordinates do.
  bool mentions(Symbol symbol) const;
  bool combines() const { return kind == FlowKind::Reduce || kind == FlowKind::Scan || kind == FlowKind::Partial; }
};

/// A node that a kernel computes in its own right, not merely on behalf of a consumer.
struct Anchor {
  NodeId node;
  /// A reduction has the coordinates of its operand here, and a Scatter or Placed node those of its source.
  std::vector<Index> coordinates;
};

struct Write {
  NodeId node;
  ValueId value;
  Index offset;
  /// For a scatter by an index, this is the Position value that takes the place of `offset`. Otherwise it is -1.
  ValueId address = -1;
  /// If it is set, the value is combined atomically with what is in memory.
  const ReductionOp* combiner = nullptr;
};

/// Operands precede their users.
struct Dataflow {
  std::vector<Flow> values;
  /// There is one for each anchor.
  std::vector<Write> writes;

  const Flow& operator[](ValueId id) const { return values[id]; }
  ValueId size() const { return static_cast<ValueId>(values.size()); }
};

/// The shape that an anchor's coordinates range over.
const Shape& domain_of(const Graph& graph, NodeId anchor);

/// Evaluates the anchors, which come producers first. One that uses another must do so at that one's own
/// coordinates. Inputs, and other nodes that `is_anchor` marks, are loaded; the rest are computed in place.
Dataflow evaluate(const Graph& graph, std::span<const Anchor> anchors, const std::vector<bool>& is_anchor);

/// Reads nodes at these coordinates as a consumer would, so one may come several times. Each gets a Write with its
/// value and no offset.
Dataflow evaluate_reads(const Graph& graph, std::span<const Anchor> reads, const std::vector<bool>& is_anchor);

}  // namespace nvfuser
