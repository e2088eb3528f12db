#pragma once

#include <array>
#include <functional>
#include <optional>
#include <variant>

#include "index/index_map.h"
#include "ops/reduction_table.h"

namespace nvfuser {

using NodeId = int32_t;

/// Each kind's comment names its struct in `attributes`, if it has one.
enum class NodeKind : uint8_t {
  Input,        // a tensor argument, in device memory
  Argument,     // Argument: a scalar argument, or a CPU scalar tensor
  Constant,     // Constant: one value everywhere
  Position,     // each element's own coordinate; rank 1
  Elementwise,  // Elementwise: an op of operands that have the node's shape or rank 0
  Cast,
  View,          // View: the operand whose map is valid; the last one where no other is
  Gather,        // Indexed: (source, index); the source, with its coordinate on the axis read from the index
  Reduce,        // Reduction: the operand combined over the axes
  Partial,       // Reduction: as Reduce, but with a first axis of blocks that each take some share of the elements
  Scan,          // Reduction: the operand's running combination along the one axis
  Scatter,       // Scatter: (base, source) and any index; the base, with the source written into its own memory
  VectorReduce,  // Reduction: as Reduce, over a last axis so short that it lies within one thread's vector
  Placed,        // Scatter: (source) and any index; new memory, of which only the source's places are written
  Product,  // (input, weight) of [rows, depth] and [features, depth], in one 16-bit type; their Float sums over the
            // depth
  Matmul,   // Matmul: a sum of products of large matrices and any bias, rounded once to the operands' type
  Library,  // Library: a call to the host
  Result,   // Result: one of a Library node's results
};

/// Some of a stored tensor's elements.
struct StridedView {
  Shape shape;
  Shape strides;
  int64_t offset = 0;
  /// It is the tensor itself.
  bool is_whole = false;

  friend bool operator==(const StridedView&, const StridedView&) = default;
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

/// What a node has besides its operands. Nodes of one kind, type and shape with equal attributes and operands are
/// equal.
namespace attributes {

struct Argument {
  bool is_cpu_tensor = false;

  friend bool operator==(const Argument&, const Argument&) = default;
};

struct Constant {
  PolymorphicValue value;
  /// It follows from the sizes, so the kernel's text must not hold it.
  bool is_dynamic = false;
  /// While a lowering is recorded, a dynamic one has these in place of its value: the bytes that the kernel takes.
  std::optional<std::array<Traced, 2>> words;

  friend bool operator==(const Constant& a, const Constant& b) {
    return sameBits(a.value, b.value) && a.is_dynamic == b.is_dynamic;
  }
};

struct Elementwise {
  const ElementwiseOp* op;
  /// It is a square whose one use is a sum over axes, which takes it by an fma.
  bool stays_unrounded = false;
  /// It is an in-place write that waits for every other segment.
  bool runs_last = false;

  friend bool operator==(const Elementwise&, const Elementwise&) = default;
};

struct View {
  /// There is one for each operand.
  std::vector<IndexMap> maps;

  friend bool operator==(const View&, const View&) = default;
};

struct Indexed {
  int64_t axis;

  friend bool operator==(const Indexed&, const Indexed&) = default;
};

struct Scatter {
  /// The coordinates in the base, from those in the source. Without an index, no two elements have the same place.
  std::vector<Index> place;
  /// An index, which has the source's shape, first replaces the coordinate on this axis by one below `extent`.
  int64_t axis = 0;
  int64_t extent = 0;
  /// It combines each element with what is there, atomically. Without one, the element overwrites that.
  const ReductionOp* combiner = nullptr;
  /// Its bits must not depend on the order in which threads run. `settle_repeated_indices` sees to that.
  bool is_reproducible = false;

  friend bool operator==(const Scatter&, const Scatter&) = default;
};

struct Reduction {
  const ReductionOp* op;
  Shape axes;

  friend bool operator==(const Reduction&, const Reduction&) = default;
};

/// The operands are the two matrices of each term, and then the bias. The result is [batch, rows, columns] in row-major
/// order, whatever the node's shape.
struct Matmul {
  /// Where a matrix of [rows or columns, depth] lies in its operand. These count elements.
  struct Matrix {
    int64_t offset = 0;
    /// It is 0 if the whole batch shares the matrix.
    int64_t batch_stride = 0;
    /// That of the outer axis. The inner one is dense.
    int64_t stride = 0;
    /// The depth is the outer axis.
    bool is_transposed = false;

    friend bool operator==(const Matrix&, const Matrix&) = default;
  };

  struct Term {
    Matrix a;
    Matrix b;
    int64_t depth = 0;
    /// Once this term is added, the sum so far is multiplied by this.
    double factor = 1;

    friend bool operator==(const Term&, const Term&) = default;
  };

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<Term> terms;
  /// It has one axis, along the columns.
  std::optional<StridedView> bias;

  friend bool operator==(const Matmul&, const Matmul&) = default;
};

struct Library {
  std::shared_ptr<const LibraryOp> op;
  /// How the call sees each operand.
  std::vector<StridedView> views;
  /// For a matrix product, this says why no kernel is generated for it.
  std::string_view reason;

  friend bool operator==(const Library&, const Library&) = default;
};

struct Result {
  int64_t number;
  /// The operand of the call that it is laid out like, or -1.
  int64_t like;

  friend bool operator==(const Result&, const Result&) = default;
};

}  // namespace attributes

/// One value of a fusion whose extents all have numbers.
struct Node {
  NodeKind kind;
  DataType dtype;
  Shape shape;
  std::vector<NodeId> operands;
  std::variant<std::monostate, attributes::Argument, attributes::Constant, attributes::Elementwise, attributes::View,
               attributes::Indexed, attributes::Scatter, attributes::Reduction, attributes::Matmul, attributes::Library,
               attributes::Result>
      attributes;
  /// The argument that it is; or, for a copy, that it is written over.
  int argument = -1;
  /// The name of the TensorView that it came from, if any.
  int64_t tensor_name = -1;
  /// The anchors that have one number here share the kernel of the Matmul among them.
  int32_t matmul_kernel = -1;

  /// Where its elements are, or would be if it were stored.
  Shape strides;
  /// It is in bytes, up to kVectorBytes.
  int64_t alignment = kVectorBytes;

  /// The attributes, which must be of this type.
  template <class T>
  T& as() {
    return std::get<T>(attributes);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(attributes);
  }
  /// The attributes, or null if they are of another type.
  template <class T>
  const T* if_is() const {
    return std::get_if<T>(&attributes);
  }

  /// It is null unless the node is Elementwise.
  const ElementwiseOp* op() const { return kind == NodeKind::Elementwise ? as<attributes::Elementwise>().op : nullptr; }
  /// Whether it is Elementwise, by an op with any of these traits.
  bool has(Trait any) const { return op() && op()->has(any); }
  /// Whether it is Elementwise by the op of this name, or by its variant in hardware.
  bool computes(std::string_view name) const {
    return op() && (op()->approximates ? op()->approximates : op())->name == name;
  }
  bool runs_last() const { return op() && as<attributes::Elementwise>().runs_last; }
  bool stays_unrounded() const { return op() && as<attributes::Elementwise>().stays_unrounded; }
  /// They are empty unless the node is a View.
  std::span<const IndexMap> maps() const {
    return kind == NodeKind::View ? as<attributes::View>().maps : std::span<const IndexMap>();
  }
  const attributes::Reduction& reduction() const { return as<attributes::Reduction>(); }
  /// Whether it is a Reduce by the reduction of this name.
  bool reduces_by(std::string_view name) const { return kind == NodeKind::Reduce && reduction().op->name == name; }
  bool is_mean() const { return reduces_by(kMean.name); }
  /// Whether it cannot be computed on behalf of a consumer, one element at a time.
  bool is_always_anchor() const;

  int64_t elements() const { return product(shape); }
  int64_t bytes() const { return elements() * dataTypeSize(dtype); }
  /// Whether this library call gets an operand from the host, so that no kernel has to store it.
  bool passes_by_value(size_t position, const Node& operand) const {
    return as<attributes::Library>().op->is_scalar[position] && operand.operands.empty();
  }

  static constexpr int64_t kVectorBytes = 16;
  /// A VectorReduce combines a power of two of elements, up to this.
  static constexpr int64_t kMostInVector = 32;
};

Node argument_node(DataType dtype, int position, bool is_cpu_tensor = false);
Node constant_node(DataType dtype, Shape shape, const PolymorphicValue& value = {}, bool is_dynamic = false);
Node elementwise_node(const ElementwiseOp& op, DataType dtype, Shape shape, std::vector<NodeId> operands);

/// The argument that an in-place output is written over.
struct Destination {
  int argument;
  Shape strides;
  int64_t alignment;
  /// The arguments that have elements in common with it, itself included.
  std::vector<int> sharing;
};

struct Output {
  /// It is absent for a strided view of an argument.
  std::optional<NodeId> node;
  Shape shape;
  std::optional<StridedView> view;
  int argument = -1;
  /// It is set for an in-place output, which is not returned.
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

/// A node's operands, but for the condition of one that selects.
inline std::span<const NodeId> value_operands(const Node& node) {
  return std::span(node.operands).subspan(node.op() && node.op()->result == Result::Selected ? 1 : 0);
}

/// The node's op, or its kind, in a word.
std::string_view name_of(const Node& node);

}  // namespace nvfuser
