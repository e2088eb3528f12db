#include "runtime/launching.h"

#include <cstring>

namespace nvfuser {

kir::ParameterBytes scalar_bytes(const Argument& argument, DataType dtype) {
  if (!argument.is_tensor) return kir::encode(argument.scalar, dtype);
  if (argument.dtype != dtype) return kir::encode(*static_cast<const double*>(argument.data), dtype);
  kir::ParameterBytes result;
  std::memcpy(result.bytes.data(), argument.data, dataTypeSize(dtype));
  return result;
}

void launch_each(const CompiledKernel& kernel, kir::LaunchShape shape, int64_t shared_bytes,
                 std::span<const void*> parameters, int32_t& number, Stream stream) {
  for (number = 0; number < shape.launches; ++number) {
    if (shape.ends_unsplit && number + 1 == shape.launches) shape.grid[1] = 1;
    kernel.launch(shape, shared_bytes, const_cast<void**>(parameters.data()), stream);
  }
}

}  // namespace nvfuser
