#include "runtime/program.h"

#include <cstring>
#include <map>

#include "ir/require.h"
#include "runtime/stats.h"

namespace nvfuser {
namespace {

using kir::Parameter;
using kir::ParameterBytes;

ParameterBytes scalar_bytes(const Argument& argument, DataType dtype) {
  if (!argument.is_tensor) return kir::encode(argument.scalar, dtype);
  if (argument.dtype != dtype) return kir::encode(*static_cast<const double*>(argument.data), dtype);
  ParameterBytes result;
  std::memcpy(result.bytes.data(), argument.data, dataTypeSize(dtype));
  return result;
}

void launch(const Program::Step& step, std::span<const Argument> arguments, std::span<HostTensor> slots, void* stream) {
  const std::vector<Parameter>& parameters = step.printed.parameters;
  // Scratch that a warm call reuses. The driver has copied it by the time the launch returns.
  thread_local std::vector<ParameterBytes> patched;
  thread_local std::vector<const void*> addresses;
  patched.resize(parameters.size());
  addresses.resize(parameters.size());
  for (size_t i = 0; const Parameter& parameter : parameters) {
    addresses[i] = &patched[i];
    switch (parameter.kind) {
      case Parameter::Kind::Fixed:
        addresses[i] = &parameter.fixed;
        break;
      case Parameter::Kind::Tensor:
        addresses[i] = static_cast<const void*>(&slots[parameter.source].data);
        break;
      case Parameter::Kind::Scalar:
        patched[i] = scalar_bytes(arguments[parameter.source], parameter.dtype);
        break;
      case Parameter::Kind::Workspace:
        patched[i] =
            kir::encode(reinterpret_cast<int64_t>(slots[step.workspace].data) + parameter.source, DataType::Int);
        break;
    }
    ++i;
  }
  step.kernel->launch(step.printed.launch, step.printed.shared_bytes, const_cast<void**>(addresses.data()), stream);
  stats().kernel_launches.fetch_add(1, std::memory_order_relaxed);
}

class Assembler {
 public:
  Assembler(const Graph& graph, size_t argument_count)
      : graph_(graph), program_{.argument_count = static_cast<Program::Slot>(argument_count)} {}

  Program assemble(std::vector<DescribedKernel> kernels) && {
    for (DescribedKernel& kernel : kernels) add_step(std::move(kernel));
    for (const Output& output : graph_.outputs) add_result(output);
    for (const auto& [slot, step] : last_uses_) program_.steps[step].released.push_back(slot);
    return std::move(program_);
  }

 private:
  Program::Slot new_slot(TensorLayout layout, std::vector<Program::Slot>& allocated) {
    program_.allocations.push_back(std::move(layout));
    return allocated.emplace_back(program_.argument_count + program_.allocations.size() - 1);
  }

  Program::Slot slot_of(NodeId id, std::vector<Program::Slot>& allocated) {
    const Node& node = graph_[id];
    if (node.kind == NodeKind::Input) return node.argument;
    const auto [entry, is_new] = slots_.try_emplace(id);
    if (is_new) entry->second = new_slot({node.dtype, node.shape, node.strides}, allocated);
    return entry->second;
  }

  void add_step(DescribedKernel kernel) {
    Program::Step step{.printed = std::move(kernel.printed), .description = std::move(kernel.description)};
    for (Parameter& parameter : step.printed.parameters) {
      if (parameter.kind != Parameter::Kind::Tensor) continue;
      const Program::Slot slot = slot_of(static_cast<NodeId>(parameter.source), step.allocated);
      parameter.source = slot;
      if (slot >= program_.argument_count) last_uses_[slot] = program_.steps.size();
    }
    if (step.printed.workspace_bytes > 0) {
      step.workspace = new_slot({DataType::Byte, {step.printed.workspace_bytes}, {1}}, step.allocated);
      step.released.push_back(step.workspace);
    }
    program_.steps.push_back(std::move(step));
  }

  void add_result(const Output& output) {
    Program::Result& result = program_.results.emplace_back();
    if (output.node) {
      result.slot = slot_of(*output.node, program_.empty_outputs);
      last_uses_.erase(result.slot);
    } else if (output.window) {
      result.slot = output.window->argument;
      result.offset = output.window->offset;
      if (!output.window->is_whole) result.view = {DataType::Null, output.shape, output.window->strides};
    }
  }

  const Graph& graph_;
  Program program_;
  std::map<NodeId, Program::Slot> slots_;
  std::map<Program::Slot, size_t> last_uses_;
};

}  // namespace

void Program::load_kernels(Device& device, Host& host) {
  std::vector<const kir::PrintedKernel*> printed;
  printed.reserve(steps.size());
  for (const Step& step : steps) printed.push_back(&step.printed);
  for (size_t i = 0; auto& kernel : device.kernels_for(printed, host)) {
    steps[i].kernel = std::move(kernel);
    std::string().swap(steps[i++].printed.text);  // every signature would hold a copy
  }
}

std::vector<HostTensor> Program::run(std::span<const Argument> arguments, const Device& device, Host& host) const {
  std::vector<HostTensor> slots(argument_count + allocations.size());
  for (Slot slot = 0; slot < argument_count; ++slot) slots[slot].data = arguments[slot].data;
  const auto allocate = [&](const std::vector<Slot>& fresh) {
    for (const Slot slot : fresh) {
      const TensorLayout& layout = allocations[slot - argument_count];
      slots[slot] = host.allocate(layout, device.index());
      device.on_allocation(slots[slot].data, product(layout.sizes) * dataTypeSize(layout.dtype));
    }
  };
  allocate(empty_outputs);
  void* stream = host.current_stream(device.index());
  for (const Step& step : steps) {
    allocate(step.allocated);
    launch(step, arguments, slots, stream);
    for (const Slot slot : step.released) slots[slot] = {};
  }
  std::vector<HostTensor> outputs;
  outputs.reserve(results.size());
  for (const Result& result : results) {
    void* handle = result.slot < argument_count ? arguments[result.slot].handle : slots[result.slot].handle.get();
    outputs.push_back(result.view ? host.view(handle, *result.view, result.offset) : host.share(handle));
  }
  return outputs;
}

std::string Program::to_string() const {
  std::string text = fmt::format("{} kernel{}", steps.size(), steps.size() == 1 ? "" : "s");
  for (size_t number = 0; const Step& step : steps) {
    const kir::LaunchShape& launch = step.printed.launch;
    text += fmt::format("\n{}: {}\n  {}\n  grid {}, {} threads, {} bytes of shared memory", number++, step.printed.name,
                        step.description, fmt::join(launch.grid, " x "), launch.threads, step.printed.shared_bytes);
    const Binary& binary = step.kernel->binary;
    if (binary.registers > 0)
      text += fmt::format(", {} registers, {} bytes spilled", binary.registers, binary.spill_bytes);
  }
  return text;
}

Program assemble(const Graph& graph, size_t argument_count, std::vector<DescribedKernel> kernels) {
  return Assembler(graph, argument_count).assemble(std::move(kernels));
}

}  // namespace nvfuser
