#include "runtime/program.h"

#include <algorithm>

#include "runtime/launching.h"
#include "support/require.h"
#include "support/stats.h"

namespace nvfuser {
namespace {

using kir::Parameter;
using kir::ParameterBytes;

void launch(const Program::Kernel& kernel, std::span<const Argument> arguments, std::span<HostTensor> slots,
            Stream stream) {
  const std::vector<Parameter>& parameters = kernel.printed.parameters;
  // Scratch that a warm call reuses. The driver has copied it by the time the launch returns.
  thread_local std::vector<ParameterBytes> patched;
  thread_local std::vector<const void*> addresses;
  patched.resize(parameters.size());
  addresses.resize(parameters.size());
  int32_t number = 0;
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
            kir::encode(reinterpret_cast<int64_t>(slots[kernel.workspace].data) + parameter.source, DataType::Int);
        break;
      case Parameter::Kind::Launch:
        addresses[i] = &number;
        break;
    }
    ++i;
  }
  launch_each(*kernel.compiled, kernel.printed, addresses, number, stream);
  stats().kernel_launches.fetch_add(number, std::memory_order_relaxed);
}

/// The tensors of one call.
class Frame {
 public:
  Frame(const Program& program, std::span<const Argument> arguments, const Device& device, Host& host)
      : program_(program),
        arguments_(arguments),
        device_(device),
        host_(host),
        slots_(arguments.size() + program.layouts.size()) {
    for (size_t slot = 0; slot < arguments.size(); ++slot) slots_[slot].data = arguments[slot].data;
    allocate(program.pool);
  }

  void run(const Program::Step& step, Stream stream, const Program::Observer& observer) {
    allocate(step.pool);
    for (const Program::Slot slot : step.allocated) allocate(slot);
    if (observer && step.runs_something()) observer(program_, step, false);
    if (step.kernel >= 0) {
      kernels_begun_ = step.kernel + 1;
      launch(program_.kernels[step.kernel], arguments_, slots_, stream);
    }
    if (step.call >= 0) call_library(program_.calls[step.call]);
    if (observer && step.runs_something()) observer(program_, step, true);
    for (const Program::Slot slot : step.released) slots_[slot] = {};
  }

  bool has_begun(int kernel) const { return kernel < kernels_begun_; }

  HostTensor tensor(const Program::Operand& operand) {
    void* handle =
        operand.slot < program_.argument_count ? arguments_[operand.slot].handle : slots_[operand.slot].handle.get();
    if (operand.takes_over && operand.view) return host_.take_over(handle, *operand.view);
    return operand.view ? host_.view(handle, *operand.view, operand.offset) : host_.share(handle);
  }

 private:
  void allocate(Program::Slot slot) {
    const TensorLayout& layout = program_.layouts[slot - program_.argument_count];
    slots_[slot] = host_.allocate(layout, device_.index());
    device_.on_allocation(slots_[slot].data, layout);
  }

  void allocate(const Program::Pool& pool) {
    if (pool.slot < 0) return;
    allocate(pool.slot);
    auto* start = static_cast<char*>(slots_[pool.slot].data);
    for (const auto& [slot, offset] : pool.members) slots_[slot].data = start + offset;
  }

  void call_library(const Program::LibraryCall& call) {
    std::vector<HostTensor> views;
    std::vector<LibraryOperand> operands;
    for (const Program::Operand& operand : call.operands) {
      if (operand.slot < 0) {
        operands.push_back({.number = operand.number});
      } else if (operand.slot < program_.argument_count && !operand.view) {
        operands.push_back({arguments_[operand.slot].handle, arguments_[operand.slot].scalar});
      } else {
        operands.push_back({.handle = views.emplace_back(tensor(operand)).handle.get()});
      }
    }
    std::vector<HostTensor> results = host_.call_library(call.name, operands, call.results);
    ++stats().library_calls;
    for (size_t i = 0; i < results.size(); ++i) {
      if (call.slots[i] >= 0) slots_[call.slots[i]] = std::move(results[i]);
    }
  }

  const Program& program_;
  std::span<const Argument> arguments_;
  const Device& device_;
  Host& host_;
  std::vector<HostTensor> slots_;
  int kernels_begun_ = 0;
};

}  // namespace

bool has_layout(const Argument& tensor, const TensorLayout& layout) {
  if (tensor.dtype != layout.dtype || !std::ranges::equal(tensor.sizes, layout.sizes)) return false;
  if (product(tensor.sizes) == 0) return true;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] != layout.strides[axis]) return false;
  }
  return tensor.alignment() == Node::kVectorBytes;
}

std::vector<HostTensor> Program::run(std::span<const Argument> arguments, const Device& device, Stream stream,
                                     Host& host, const Observer& observer) const {
  Frame frame(*this, arguments, device, host);
  try {
    for (const Step& step : steps) frame.run(step, stream, observer);
  } catch (...) {
    for (const auto& [slot, kernel] : updates) {
      if (kernel && frame.has_begun(*kernel)) host.mark_written(arguments[slot].handle);
    }
    throw;
  }
  for (const Update& update : updates) host.mark_written(arguments[update.slot].handle);
  std::vector<HostTensor> outputs;
  outputs.reserve(results.size());
  for (const Operand& result : results) outputs.push_back(frame.tensor(result));
  return outputs;
}

}  // namespace nvfuser
