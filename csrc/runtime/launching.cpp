#include "runtime/launching.h"

#include <cstring>
#include <utility>

namespace nvfuser {
namespace {

void* filled_table(const kir::PrintedKernel& printed, std::span<const void*> values) {
  // A warm call reuses it. The driver has copied it by the time the launch returns.
  thread_local std::vector<std::byte> table;
  table = printed.table;
  for (size_t i = printed.first_in_table; i < printed.parameters.size(); ++i)
    std::memcpy(&table[printed.parameters[i].offset], values[i], printed.parameters[i].bytes);
  return table.data();
}

/// Puts a tensor map in the place of each address that the kernel takes as one.
void encode_maps(const CompiledKernel& kernel, const kir::PrintedKernel& printed, std::span<const void*> values) {
  // A launch copies its parameters, so a captured graph keeps maps of its own.
  thread_local std::vector<EncodedTensorMap> encoded;
  for (size_t i = 0; i < values.size(); ++i) {
    const TensorMap* map = printed.parameters[i].map.get();
    if (!map) continue;
    encoded.resize(values.size());
    kernel.encode(*map, *static_cast<char* const*>(values[i]) + map->offset, encoded[i]);
    values[i] = &encoded[i];
  }
}

}  // namespace

kir::ParameterBytes scalar_bytes(const Argument& argument, DataType dtype) {
  if (!argument.is_tensor) return kir::encode(argument.scalar, dtype);
  if (argument.dtype != dtype) return kir::encode(*static_cast<const double*>(argument.data), dtype);
  kir::ParameterBytes result;
  std::memcpy(result.bytes.data(), argument.data, dataTypeSize(dtype));
  return result;
}

void launch_each(const CompiledKernel& kernel, const kir::PrintedKernel& printed, std::span<const void*> values,
                 int32_t& number, Stream stream) {
  encode_maps(kernel, printed, values.first(printed.parameters.size()));
  kir::LaunchShape shape = printed.launch;
  for (number = 0; number < shape.launches; ++number) {
    if (shape.ends_unsplit && number + 1 == shape.launches) shape.grid[1] = 1;
    if (printed.table.empty()) {
      kernel.launch(shape, printed.shared_bytes, const_cast<void**>(values.data()), stream);
    } else {
      const void* const first = std::exchange(values[printed.first_in_table], filled_table(printed, values));
      kernel.launch(shape, printed.shared_bytes, const_cast<void**>(values.data()), stream);
      values[printed.first_in_table] = first;
    }
  }
}

}  // namespace nvfuser
