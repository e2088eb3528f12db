#pragma once

#include "runtime/program.h"

namespace nvfuser {

/// A number, or the element of a CPU scalar tensor, as a kernel takes it.
kir::ParameterBytes scalar_bytes(const Argument& argument, DataType dtype);

/// Makes each of a kernel's launches. `values` has the address of each parameter's value, and `number` counts the
/// launches.
void launch_each(const CompiledKernel& kernel, const kir::PrintedKernel& printed, std::span<const void*> values,
                 int32_t& number, Stream stream);

}  // namespace nvfuser
