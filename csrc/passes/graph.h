#pragma once

#include <optional>

#include "index/index_map.h"
#include "ops/op_table.h"

namespace nvfuser {

using NodeId = int32_t;

enum class NodeKind : uint8_t {
  Input,        // a tensor argument, in device memory
  Argument,     // a scalar argument, or a CPU scalar tensor
  Constant,     // `value` everywhere
  Position,     // each element's own coordinate; rank 1
  Elementwise,  // `op` of operands that have the node's shape or rank 0
  Cast,
  View,    // the operand whose map is valid; the last one where no other is
  Gather,  // (source, index): the source, with its coordinate on `axes[0]` read from the index
  Reduce,  // the operand combined by `op` over `axes`
};

/// One value of a fusion whose extents all have numbers.
struct Node {
  NodeKind kind;
  DataType dtype;
  Shape shape;
  std::vector<NodeId> operands;
  const ElementwiseOp* op = nullptr;
  std::vector<int64_t> axes;
  std::vector<IndexMap> maps;
  PolymorphicValue value;
  /// A constant that follows from the sizes, which the kernel's text must not hold.
  bool is_dynamic = false;
  int argument = -1;

  /// Where its elements are, or would be if it were stored.
  Shape strides;
  /// In bytes, up to kVectorBytes.
  int64_t alignment = kVectorBytes;

  int64_t elements() const { return product(shape); }
  int64_t bytes() const { return elements() * dataTypeSize(dtype); }

  static constexpr int64_t kVectorBytes = 16;
};

/// A result that only views an argument.
struct Window {
  int argument;
  Shape strides;
  int64_t offset;
  /// It is the argument itself.
  bool is_whole;
};

struct Output {
  /// Absent for a window.
  std::optional<NodeId> node;
  Shape shape;
  std::optional<Window> window;
  /// The order in memory that the user asked for, outermost first.
  std::optional<std::vector<int64_t>> memory_order;
  /// Outputs with equal numbers are one value of the definition, and are returned as one tensor.
  int identity;
};

/// A fusion bound to a signature: what the passes rewrite and the planner reads. Operands precede their users.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Output> outputs;

  const Node& operator[](NodeId id) const { return nodes[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes.size()); }
  NodeId add(Node node);
  /// An elementwise copy of a node.
  NodeId add_copy(NodeId id);
  /// How often each node is an operand or an output.
  std::vector<int> use_counts() const;
  std::string to_string() const;
};

/// The node's op, or its kind, in a word.
std::string_view name_of(const Node& node);

}  // namespace nvfuser
