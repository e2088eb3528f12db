#pragma once

#include "driver/device.h"

namespace nvfuser {

/// A scalar argument or a CPU scalar tensor, as a kernel takes it.
kir::ParameterBytes scalar_bytes(const Argument& argument, DataType dtype);

/// Makes each of a kernel's launches. `number` counts them, and one of `parameters` may point to it.
void launch_each(const CompiledKernel& kernel, kir::LaunchShape shape, int64_t shared_bytes,
                 std::span<const void*> parameters, int32_t& number, Stream stream);

}  // namespace nvfuser
