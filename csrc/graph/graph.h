#pragma once

#include <functional>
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
  // The rest cannot be computed on behalf of a consumer, one element at a time.
  Reduce,   // the operand combined by `op` over `axes`
  Partial,  // as Reduce, but with a first axis of blocks that each take some share of the elements
  Scan,     // the operand's running combination by `op` along `axes[0]`
  Scatter,  // (base, index, source): the base, overwritten in its own memory where the index says on `axes[0]`
  Library,  // a call to the host
  Result,   // result number `axes[0]` of a Library node; `axes[1]` is the operand that it is laid out like, or -1
};

/// Some of a stored tensor's elements.
struct StridedView {
  Shape shape;
  Shape strides;
  int64_t offset = 0;
  /// It is the tensor itself.
  bool is_whole = false;
};

struct LibraryOp {
  struct Result {
    DataType dtype;
    Shape shape;
    Shape strides;
  };

  std::string name;
  std::vector<bool> is_scalar;
  std::vector<Result> results;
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
  /// The argument that it is; or, for a copy, that it is written over.
  int argument = -1;
  bool is_cpu_tensor = false;
  /// A square whose one use is a sum over axes, which takes it by an fma.
  bool stays_unrounded = false;
  /// An in-place write that waits for every other segment.
  bool runs_last = false;
  std::shared_ptr<const LibraryOp> library;
  /// How a library call sees each operand.
  std::vector<StridedView> windows;
  /// Of the TensorView that it came from, if any.
  int64_t tensor_name = -1;

  /// Where its elements are, or would be if it were stored.
  Shape strides;
  /// In bytes, up to kVectorBytes.
  int64_t alignment = kVectorBytes;

  int64_t elements() const { return product(shape); }
  int64_t bytes() const { return elements() * dataTypeSize(dtype); }
  /// Whether it is a Reduce by `mean`. Partial means combine only with their counts, so no plain total holds one.
  bool is_mean() const { return kind == NodeKind::Reduce && op->name == "mean"; }
  /// Whether this library call gets an operand from the host, so that no kernel has to store it.
  bool passes_by_value(size_t position, const Node& operand) const {
    return library->is_scalar[position] && operand.operands.empty();
  }

  static constexpr int64_t kVectorBytes = 16;
};

/// The argument that an in-place output is written over.
struct Destination {
  int argument;
  Shape strides;
  int64_t alignment;
  /// The arguments that have elements in common with it, itself included.
  std::vector<int> sharing;
};

struct Output {
  /// Absent for a window on an argument.
  std::optional<NodeId> node;
  Shape shape;
  std::optional<StridedView> window;
  int argument = -1;
  /// Set for an in-place output, which is not returned.
  std::optional<Destination> destination;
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
  NodeId add_copy(NodeId id, std::string_view op = "set");
  /// How often each node is an operand or an output.
  std::vector<int> use_counts() const;
  std::string to_string() const;
};

/// Replaces each node by what `change` makes of it. That may first add nodes for it to use to the new graph.
Graph transform_nodes(Graph old, const std::function<void(Graph& graph, NodeId old_id, Node& node)>& change);

/// The node's op, or its kind, in a word.
std::string_view name_of(const Node& node);

}  // namespace nvfuser
