#pragma once

#include <map>

#include "kernel/loop_ir.h"

namespace nvfuser::kir {

/// Writes a kernel from top to bottom.
class Builder {
 public:
  explicit Builder(const Graph& graph) : graph_(graph), open_(1) {}

  void add(decltype(Statement::node) statement) { open_.back().push_back({std::move(statement)}); }
  /// Returns `stem`, with the next number for that stem.
  std::string fresh_name(std::string_view stem);

  /// The kernel's one parameter for this node.
  BufferId tensor(NodeId node, bool is_output);
  /// A parameter through which TMA reads or writes this node.
  BufferId tensor_map(NodeId node, const TensorMap& map, bool is_output = false);
  /// Returns the name of the kernel's one argument for this table, which must outlive the builder.
  std::string piece_table(const PieceTable& table);
  /// The tensor in the table that a symbol picks. Each index into it must follow from that symbol, and so stay in its
  /// scope.
  BufferId piece_of(const PieceTable& table, Symbol piece);
  /// Declares a local buffer here.
  BufferId local(std::string_view stem, DataType dtype, int64_t elements, bool is_zeroed = false);
  /// Adds a buffer that threads share.
  BufferId scratch(std::string_view stem, DataType dtype, int64_t elements, Space space);
  Buffer& buffer(BufferId id) { return kernel_.buffers[id]; }
  Value load(BufferId buffer, Index index) const;
  Value whole(BufferId buffer, bool is_written, Index first = {}) const;

  Value let(std::string_view stem, Value value);
  /// Gives `value` a symbol that keeps what is known about it. `name` must be free in this scope.
  Index let_index(Symbol name, const Index& value);
  /// Names an index that a call computes, and that lies in `range`.
  Index let_computed(std::string_view stem, Value value, Range range);
  /// Names a thread or block index, such as `blockIdx.x`.
  Index let_builtin(Symbol name, const char* builtin, Traced extent);

  /// With an extent of 1 there is no loop, and the body's counter is 0.
  void loop(Symbol counter, Number extent, LoopKind kind, const std::function<void(const Index&)>& body);
  void strided_loop(Symbol counter, const Index& start, Number end, Number step,
                    const std::function<void(const Index&)>& body);
  /// All predication goes through here: the body runs where the condition holds.
  void guard(const Condition& condition, const std::function<void()>& body);
  void branch(const Condition& condition, const std::function<void()>& body, const std::function<void()>& otherwise);
  /// A branch between whole warps, which work side by side. If `body` needs barriers, `barrier_threads` says how many
  /// threads run it.
  void split_roles(const Condition& condition, const std::function<void()>& body,
                   const std::function<void()>& otherwise, int64_t barrier_threads = 0);
  void fill(BufferId local, const Value& value);

  /// What has been written so far runs before the wait for the previous kernel, which otherwise comes first.
  void end_early_part() { early_statements_ = std::ssize(open_.front()); }

  Kernel finish(std::string name, const LaunchShape& launch) &&;

 private:
  Block nested(const std::function<void()>& body);
  BufferId add_buffer(Buffer buffer);

  const Graph& graph_;
  Kernel kernel_;
  std::vector<Block> open_;
  int64_t early_statements_ = 0;
  std::map<NodeId, BufferId> tensors_;
  std::map<const PieceTable*, size_t> tables_;
  std::map<std::string, int, std::less<>> name_counts_;
};

}  // namespace nvfuser::kir
