#include "driver/described_arguments.h"

#include "support/require.h"

namespace nvfuser {

DescribedArguments::DescribedArguments(const KernelArgumentHolder& holder, std::string_view role) {
  values_.reserve(holder.size());
  for (const KernelArgument& argument : holder) {
    if (!argument.host()) {
      values_.push_back({.scalar = argument.number()});
      continue;
    }
    TensorDescription tensor;
    try {
      tensor = argument.host()->describe(argument.handle());
    } catch (const Error& refusal) {
      fail("{} {}: {}", role, values_.size(), refusal.what());
    }
    void* copy = tensor.copy.handle.get();
    values_.push_back({.is_tensor = true,
                       .dtype = tensor.dtype,
                       .sizes = {tensor.sizes, tensor.rank},
                       .strides = {tensor.strides, tensor.rank},
                       .data = tensor.data,
                       .device = tensor.device,
                       .has_address = true,
                       .is_copy = copy != nullptr,
                       .handle = copy ? copy : argument.handle()});
    if (copy) copies_.push_back(std::move(tensor.copy));
  }
}

}  // namespace nvfuser
