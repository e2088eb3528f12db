#pragma once

#include "driver/kernel_arguments.h"
#include "graph/arguments.h"

namespace nvfuser {

/// A KernelArgumentHolder as the compiler reads it. It borrows from the holder.
class DescribedArguments {
 public:
  /// `role` names the arguments in errors.
  explicit DescribedArguments(const KernelArgumentHolder& holder, std::string_view role = "input");

  std::span<const Argument> values() const { return values_; }

 private:
  std::vector<Argument> values_;
  std::vector<HostTensor> copies_;
};

}  // namespace nvfuser
