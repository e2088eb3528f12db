#include "compiler/assemble.h"

#include <algorithm>

#include "explain/explain.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

Program::Operand through(Program::Slot slot, const StridedView& view) {
  if (view.is_whole) return {slot};
  return {slot, TensorLayout{DataType::Null, view.shape, view.strides}, view.offset};
}

/// Whether the fusion leaves this argument to its caller, updated.
bool is_updated(const Graph& graph, int argument) {
  return std::ranges::any_of(graph.outputs, [&](const Output& output) {
    return output.destination && output.destination->argument == argument;
  });
}

}  // namespace

Assembler::Assembler(const Graph& graph, const std::vector<bool>& is_stored, size_t argument_count)
    : graph_(graph),
      traffic_(graph, is_stored),
      program_{.argument_count = static_cast<Program::Slot>(argument_count)} {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].kind == NodeKind::Result) library_results_.emplace(graph[id].operands[0], id);
  }
}

Program::Slot Assembler::new_slot(TensorLayout layout) {
  program_.layouts.push_back(std::move(layout));
  return program_.argument_count + static_cast<Program::Slot>(program_.layouts.size()) - 1;
}

Program::Slot Assembler::slot_of(NodeId id) {
  const Node& node = graph_[id];
  if (node.kind == NodeKind::Scatter) return slot_of(node.operands[0]);
  if (node.argument >= 0) return node.argument;
  const auto [entry, is_new] = slots_.try_emplace(id);
  if (is_new) {
    entry->second = new_slot({node.dtype, node.shape, node.strides});
    program_.steps.back().allocated.push_back(entry->second);
  }
  last_uses_[entry->second] = program_.steps.size() - 1;
  return entry->second;
}

void Assembler::add_kernel(std::span<const Segment> segments, Program::Kernel made) {
  Program::Step& step = program_.steps.emplace_back(Program::Step{.kernel = static_cast<int>(program_.kernels.size())});
  for (const Segment& segment : segments) step.bytes += traffic_.enter(segment);
  step.bytes.read_again = made.bytes_read_again;
  Program::Kernel& kernel = program_.kernels.emplace_back(std::move(made));
  for (kir::Parameter& parameter : kernel.printed.parameters) {
    if (parameter.kind != kir::Parameter::Kind::Tensor) continue;
    const auto id = static_cast<NodeId>(parameter.source);
    const Program::Slot slot = slot_of(id);
    parameter.source = slot;
    if (slot < program_.argument_count && graph_[id].kind != NodeKind::Input) first_writers_.emplace(slot, step.kernel);
  }
  if (kernel.printed.workspace_bytes > 0) {
    kernel.workspace = new_slot({DataType::Byte, {kernel.printed.workspace_bytes}, {1}});
    step.allocated.push_back(kernel.workspace);
    step.released.push_back(kernel.workspace);
  }
}

Program::Operand Assembler::library_operand(const Node& call, size_t position) {
  const Node& operand = graph_[call.operands[position]];
  if (call.passes_by_value(position, operand) && operand.kind == NodeKind::Constant)
    return {.number = operand.as<attributes::Constant>().value};
  return through(slot_of(call.operands[position]), call.as<attributes::Library>().views[position]);
}

void Assembler::add_library_call(const Segment& segment) {
  const NodeId id = segment.anchors[0].node;
  const Node& node = graph_[id];
  program_.steps.push_back({.call = static_cast<int>(program_.calls.size()), .bytes = traffic_.enter(segment)});
  const LibraryOp& op = *node.as<attributes::Library>().op;
  Program::LibraryCall call{.name = op.name, .reason = node.as<attributes::Library>().reason};
  for (size_t i = 0; i < node.operands.size(); ++i) call.operands.push_back(library_operand(node, i));
  for (const auto& [dtype, shape, strides] : op.results) call.results.push_back({dtype, shape, strides});
  call.slots.resize(call.results.size(), -1);
  for (auto [at, end] = library_results_.equal_range(id); at != end; ++at) {
    const Node& result = graph_[at->second];
    const int64_t number = result.as<attributes::Result>().number;
    call.results[number].strides = result.strides;
    call.slots[number] = slots_[at->second] = new_slot(call.results[number]);
    slot_of(at->second);
  }
  program_.calls.push_back(std::move(call));
}

std::set<Program::Slot> Assembler::seen_by_host() const {
  std::set<Program::Slot> seen;
  for (const Program::Operand& result : program_.results) seen.insert(result.slot);
  for (const Program::LibraryCall& call : program_.calls) {
    for (const Program::Operand& operand : call.operands) seen.insert(operand.slot);
  }
  return seen;
}

int64_t Assembler::bytes_in_pool(Program::Slot slot) const {
  constexpr int64_t kAlignment = 256;
  const TensorLayout& layout = program_.layouts[slot - program_.argument_count];
  return round_up(product(layout.sizes) * dataTypeSize(layout.dtype), kAlignment);
}

// Running out of memory must not leave some inputs written and others not, so nothing is allocated after the first
// write. The later intermediates take turns in one allocation.
void Assembler::allocate_before_writing() {
  const auto writes = [&](const Program::Step& step) {
    return step.kernel >= 0 && std::ranges::count(program_.updates, step.kernel, &Program::Update::kernel) != 0;
  };
  const auto first = std::ranges::find_if(program_.steps, writes);
  if (first == program_.steps.end()) return;
  const std::set<Program::Slot> seen = seen_by_host();
  Program::Pool pool;
  std::map<int64_t, Program::Slot> in_use;  // by offset
  int64_t total = 0;
  for (Program::Step& step : std::span(first + 1, program_.steps.end())) {
    for (const Program::Slot slot : std::exchange(step.allocated, {})) {
      if (seen.contains(slot)) {
        first->allocated.push_back(slot);
        continue;
      }
      int64_t offset = 0;
      for (const auto& [start, other] : in_use) {
        if (offset + bytes_in_pool(slot) <= start) break;
        offset = start + bytes_in_pool(other);
      }
      if (bytes_in_pool(slot) > 0) in_use.emplace(offset, slot);
      pool.members.emplace_back(slot, offset);
      total = std::max(total, offset + bytes_in_pool(slot));
    }
    std::erase_if(in_use, [&](const auto& entry) { return std::ranges::count(step.released, entry.second) != 0; });
  }
  if (pool.members.empty()) return;
  pool.slot = new_slot({DataType::Byte, {total}, {1}});
  first->pool = std::move(pool);
}

void Assembler::pool_small_tensors() {
  const std::set<Program::Slot> seen = seen_by_host();
  std::map<Program::Slot, int64_t> offsets;
  int64_t total = 0;
  for (const Program::Step& step : program_.steps) {
    for (const Program::Slot slot : step.allocated) {
      const int64_t bytes = bytes_in_pool(slot);
      if (seen.contains(slot) || bytes > fitted::kMostPooledBytes / 4 || total + bytes > fitted::kMostPooledBytes)
        continue;
      offsets.emplace(slot, total);
      total += bytes;
    }
  }
  if (offsets.size() < 2) return;
  for (Program::Step& step : program_.steps) {
    std::erase_if(step.allocated, [&](Program::Slot slot) { return offsets.contains(slot); });
  }
  program_.pool = {new_slot({DataType::Byte, {total}, {1}}), {offsets.begin(), offsets.end()}};
}

Program Assembler::finish() && {
  program_.steps.emplace_back();  // for outputs with no elements, which nothing has made
  for (const Output& output : graph_.outputs) {
    if (output.destination) {
      program_.updates.push_back({output.destination->argument, first_writers_[output.destination->argument]});
      continue;
    }
    const Program::Slot slot = output.node ? slot_of(*output.node) : output.argument;
    const bool is_computed = output.node && !graph_[*output.node].operands.empty();
    if (is_computed && slot < program_.argument_count && !is_updated(graph_, slot)) {  // that is a spare input
      const Node& node = graph_[*output.node];
      program_.results.push_back(
          {.slot = slot, .view = TensorLayout{node.dtype, node.shape, node.strides}, .takes_over = true});
      continue;
    }
    program_.results.push_back(through(slot, output.view.value_or(StridedView{.is_whole = true})));
  }
  for (const auto& written : first_writers_) program_.written_arguments.push_back(written.first);
  for (const auto& [slot, step] : last_uses_) {
    if (step + 1 < program_.steps.size()) program_.steps[step].released.push_back(slot);
  }
  pool_small_tensors();
  allocate_before_writing();
  program_.input_bytes = traffic_.input_bytes();
  program_.output_bytes = traffic_.output_bytes();
  return std::move(program_);
}

Program assemble(Draft made, bool is_by_hand) {
  auto& [graph, parts, argument_count, choices] = made.fusion;
  Assembler assembler(graph, parts.is_stored, argument_count);
  std::vector<std::vector<Segment>> by_step;
  for (Draft::Step& step : made.steps) {
    std::vector<Segment>& segments = by_step.emplace_back();
    for (const size_t position : step.segments) segments.push_back(std::move(parts.segments[position]));
    step.kernel ? assembler.add_kernel(segments, std::move(*step.kernel)) : assembler.add_library_call(segments[0]);
  }
  Program program = std::move(assembler).finish();
  program.origins = std::make_shared<Origins>(Origins{std::move(graph), std::move(by_step), is_by_hand});
  return program;
}

}  // namespace nvfuser
