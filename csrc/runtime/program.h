#pragma once

#include "passes/arguments.h"
#include "runtime/device.h"

namespace nvfuser {

/// The launch plan for one signature. Running it allocates, patches pointers and launches; it never sees the IR.
struct Program {
  /// Names a tensor of a call. The first slots are the arguments, and `allocations` follow.
  using Slot = int32_t;

  struct Step {
    /// Its tensor parameters name slots.
    kir::PrintedKernel printed;
    std::shared_ptr<const CompiledKernel> kernel;
    /// The plan, in words.
    std::string description;
    std::vector<Slot> allocated;
    std::vector<Slot> released;
    Slot workspace = -1;
  };

  struct Result {
    Slot slot;
    /// Set if it is a view of the slot.
    std::optional<TensorLayout> view;
    int64_t offset = 0;
  };

  Slot argument_count = 0;
  std::vector<TensorLayout> allocations;
  /// Outputs with no elements, which no step makes.
  std::vector<Slot> empty_outputs;
  std::vector<Step> steps;
  std::vector<Result> results;

  /// For both of these, the device must be active.
  void load_kernels(Device& device, Host& host);
  std::vector<HostTensor> run(std::span<const Argument> arguments, const Device& device, Host& host) const;
  std::string to_string() const;
};

struct DescribedKernel {
  kir::PrintedKernel printed;
  std::string description;
};

/// Gives each tensor a slot, which is allocated for the kernel that writes it and released after the last that reads
/// it.
Program assemble(const Graph& graph, size_t argument_count, std::vector<DescribedKernel> kernels);

}  // namespace nvfuser
