#include "kernel/builder.h"

namespace nvfuser::kir {

// Every name gets a number, which also keeps it apart from functions such as `exp2` and `log10`.
std::string Builder::fresh_name(std::string_view stem) {
  std::string name(stem);
  const int number = name_counts_[name]++;
  return name.append(1, '_').append(std::to_string(number));
}

BufferId Builder::add_buffer(Buffer buffer) {
  kernel_.buffers.push_back(std::move(buffer));
  return static_cast<BufferId>(kernel_.buffers.size()) - 1;
}

BufferId Builder::tensor(NodeId node, bool is_output) {
  if (const auto found = tensors_.find(node); found != tensors_.end()) return found->second;
  return tensors_[node] = add_buffer({.name = fresh_name(is_output ? "out" : "in"),
                                      .dtype = graph_[node].dtype,
                                      .space = Space::Tensor,
                                      .node = node,
                                      .alignment = graph_[node].alignment,
                                      .is_output = is_output});
}

BufferId Builder::tensor_map(NodeId node, const TensorMap& map, bool is_output) {
  return add_buffer({.name = fresh_name("map"),
                     .dtype = graph_[node].dtype,
                     .space = Space::Tensor,
                     .node = node,
                     .is_output = is_output,
                     .map = std::make_shared<TensorMap>(map)});
}

std::string Builder::piece_table(const PieceTable& table) {
  const auto [entry, is_new] = tables_.emplace(&table, tables_.size());
  if (is_new) kernel_.tables.emplace_back(graph_[table.pieces[0].tensor].dtype, table);
  return table_name(entry->second);
}

BufferId Builder::piece_of(const PieceTable& table, Symbol piece) {
  Buffer buffer{piece_table(table) + ".tensors[" + format_as(piece) + "]", graph_[table.pieces[0].tensor].dtype,
                Space::Tensor};
  for (const PieceTable::Piece& each : table.pieces)
    buffer.alignment = std::min(buffer.alignment, graph_[each.tensor].alignment);
  return add_buffer(std::move(buffer));
}

BufferId Builder::local(std::string_view stem, DataType dtype, int64_t elements, bool is_zeroed) {
  const BufferId id = add_buffer({fresh_name(stem), dtype, Space::Local, elements});
  add(Declare{id, is_zeroed});
  return id;
}

BufferId Builder::scratch(std::string_view stem, DataType dtype, int64_t elements, Space space) {
  return add_buffer({fresh_name(stem), dtype, space, elements});
}

Value Builder::load(BufferId buffer, Index index) const {
  return {
      .kind = Value::Kind::Load, .dtype = kernel_.buffers[buffer].dtype, .index = std::move(index), .buffer = buffer};
}

Value Builder::whole(BufferId buffer, bool is_written, Index first) const {
  return {.kind = Value::Kind::Buffer, .index = std::move(first), .buffer = buffer, .has_effect = is_written};
}

Value Builder::let(std::string_view stem, Value value) {
  Value variable{.kind = Value::Kind::Variable, .dtype = value.dtype, .text = fresh_name(stem)};
  add(Let{variable.text, std::move(value), variable.dtype});
  return variable;
}

Index Builder::let_index(Symbol name, const Index& value) {
  if (value.is_constant()) return value;
  add(Let{format_as(name), index_value(value)});
  return Index::symbol(name, value.range(), value.multiple());
}

Index Builder::let_computed(std::string_view stem, Value value, Range range) {
  const std::string name = fresh_name(stem);
  add(Let{name, std::move(value)});
  return Index::symbol(name, range);
}

Index Builder::let_builtin(Symbol name, const char* builtin, Traced extent) {
  add(Let{format_as(name), {.kind = Value::Kind::Variable, .text = builtin}});
  // It is never a constant, and never bounded more tightly than this: one more block must not change the text.
  return Index::symbol(name, {0, larger(extent - 1, 1)});
}

Block Builder::nested(const std::function<void()>& body) {
  open_.emplace_back().reserve(2);
  body();
  Block block = std::move(open_.back());
  open_.pop_back();
  return block;
}

void Builder::loop(Symbol counter, Number extent, LoopKind kind, const std::function<void(const Index&)>& body) {
  if (extent == 1) return body(0);
  add(Loop{counter, 0, extent, 1, kind, nested([&] { body(Index::counter(counter, extent.value)); })});
}

void Builder::strided_loop(Symbol counter, const Index& start, Number end, Number step,
                           const std::function<void(const Index&)>& body) {
  const Index position = Index::symbol(counter, {0, end.value + step.value}, gcd(start.multiple(), step.value));
  add(Loop{counter, start, end, step, LoopKind::Serial, nested([&] { body(position); })});
}

void Builder::guard(const Condition& condition, const std::function<void()>& body) {
  if (condition.is_true()) return body();
  if (!condition.is_false()) add(If{condition, nested(body)});
}

void Builder::branch(const Condition& condition, const std::function<void()>& body,
                     const std::function<void()>& otherwise) {
  add(If{condition, nested(body), nested(otherwise)});
}

void Builder::split_roles(const Condition& condition, const std::function<void()>& body,
                          const std::function<void()>& otherwise, int64_t barrier_threads) {
  add(If{condition, nested(body), nested(otherwise), true, barrier_threads});
}

void Builder::fill(BufferId local, const Value& value) {
  loop("slot", buffer(local).elements, LoopKind::Unrolled, [&](const Index& slot) { add(Store{local, slot, value}); });
}

Kernel Builder::finish(std::string name, const LaunchShape& launch) && {
  kernel_.name = std::move(name);
  kernel_.launch = launch;
  kernel_.body = std::move(open_.front());
  // A grid that is admitted early lands wherever there is room first, which can load the SMs unevenly.
  const bool admits_next = launch.launches - (launch.ends_unsplit ? 1 : 0) == 1 || launch.fills_sm;
  if (launch.uses_dependent_launch) {
    const auto wait = kernel_.body.insert(kernel_.body.begin() + early_statements_, {WaitForPreviousKernel{}});
    if (admits_next) kernel_.body.insert(wait + 1, {AdmitNextKernel{}});
  }
  return std::move(kernel_);
}

}  // namespace nvfuser::kir
