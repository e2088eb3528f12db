#include "graph/arguments.h"

#include <algorithm>
#include <array>

#include "graph/overlap.h"
#include "ir/packing.h"
#include "ir/sharding.h"
#include "support/counted.h"

namespace nvfuser {
namespace {

void check_strides(size_t position, const TensorView& declared, const Argument& given) {
  const std::vector<int64_t> order = declared.memoryOrder();
  const Contiguity contiguity = declared.memoryContiguity();
  constexpr int64_t kAnyStride = -1;
  int64_t dense_stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    const int64_t axis = order[place];
    const int64_t stride = given.strides[axis];
    const std::optional<bool> contiguous = contiguity[place];
    if (given.sizes[axis] == 1) {  // its stride means nothing
      if (contiguous == false) dense_stride = kAnyStride;
    } else if (!contiguous) {
      NVF_REQUIRE(stride == 0, "input {}: axis {} is declared expanded, so expected stride 0, but got strides {}",
                  position, axis, given.strides);
    } else {
      NVF_REQUIRE(!*contiguous || dense_stride == kAnyStride || stride == dense_stride,
                  "input {}: axis {} is declared contiguous, so expected stride {}, but got sizes {} with strides {}",
                  position, axis, dense_stride, given.sizes, given.strides);
      dense_stride = stride * given.sizes[axis];
    }
  }
}

void check_tensor(size_t position, const TensorView& declared, const Argument& given) {
  NVF_REQUIRE(given.is_tensor, "input {}: expected a tensor, but got the number {}", position, toString(given.scalar));
  NVF_REQUIRE(std::ssize(given.sizes) == declared.rank(), "input {}: expected rank {}, but got rank {} (sizes {})",
              position, declared.rank(), given.sizes.size(), given.sizes);
  NVF_REQUIRE(unpackedType(given.dtype) == declared.dtype(), "input {}: expected dtype {}, but got {}", position,
              declared.dtype(), given.dtype);
  NVF_REQUIRE(!declared.isCpuScalar() || given.device == Argument::kCpu,
              "input {}: it is declared is_cpu, but got a tensor on cuda:{}", position, given.device);
  const int64_t packed_axis = isPacked(declared) ? packedAxis(declared) : -1;
  for (int64_t axis = 0; const IterDomain* id : declared.dims()) {
    const int64_t size = given.sizes[axis] * (axis == packed_axis ? 2 : 1);
    NVF_REQUIRE(id->extent()->constantInt().value_or(size) == size,
                "input {}: expected size {} on axis {}, but got sizes {}{}", position, id->extent()->toString(), axis,
                given.sizes, axis == packed_axis ? ", with two elements in each byte of that axis" : "");
    NVF_REQUIRE(given.strides[axis] >= 0, "input {}: strides must not be negative, but got {}", position,
                given.strides);
    ++axis;
  }
  if (product(given.sizes) > 0) check_strides(position, declared, given);
}

void check_scalar(size_t position, const Val& declared, const Argument& given) {
  NVF_REQUIRE(!given.is_tensor, "input {}: expected a scalar of dtype {}, but got a tensor", position,
              declared.dtype());
  constexpr std::array python_types = {"bool", "int", "float", "complex"};
  NVF_REQUIRE(kindOf(given.scalar) <= kindOf(declared.dtype()),
              "input {}: expected a scalar of dtype {}, but got the {} {}", position, declared.dtype(),
              python_types[given.scalar.index()], toString(given.scalar));
}

}  // namespace

int64_t Argument::alignment() const {
  const auto address = reinterpret_cast<uintptr_t>(data) | Node::kVectorBytes;
  return int64_t{1} << std::countr_zero(address);
}

void check_arguments(const Fusion& fusion, std::span<const Argument> arguments) {
  NVF_REQUIRE(!isSharded(fusion),
              "this fusion is sharded over a device mesh, so only Python's execute and execute_with_dtensors take it");
  NVF_REQUIRE(arguments.size() == fusion.inputs().size(), "expected {}, but got {}",
              counted(fusion.inputs().size(), "input"), arguments.size());
  for (size_t position = 0; const Val* input : fusion.inputs()) {
    if (input->isA<TensorView>()) {
      check_tensor(position, *input->as<TensorView>(), arguments[position]);
    } else {
      check_scalar(position, *input, arguments[position]);
    }
    ++position;
  }
}

void check_storage(size_t position, const Argument& tensor, int64_t stored) {
  const Footprint span(tensor);
  NVF_REQUIRE(span.end == span.begin || stored >= span.end - span.begin,
              "input {}: sizes {} with strides {} need {} bytes, but its storage has been cut to {}", position,
              tensor.sizes, tensor.strides, span.end - span.begin, std::max<int64_t>(stored, 0));
}

void check_range(size_t position, const PolymorphicValue& given, DataType dtype) {
  const auto* integer = std::get_if<int64_t>(&given);
  NVF_REQUIRE(!integer || kindOf(dtype) != TypeKind::Integer || convertValue(given, dtype) == given,
              "input {}: {} is out of range for a scalar of dtype {}", position, *integer, dtype);
}

std::vector<Destination> check_destinations(const Fusion& fusion, std::span<const Argument> arguments) {
  std::vector<Destination> destinations;
  for (const Fusion::Update& update : fusion.updates()) {
    const auto position = static_cast<int>(std::ranges::find(fusion.inputs(), update.input) - fusion.inputs().begin());
    const Argument& target = arguments[position];
    NVF_REQUIRE(!target.is_copy,
                "input {} is written in place, so it cannot be a lazily negated or conjugated view, or misaligned",
                position);
    NVF_REQUIRE(!overlaps_itself(target),
                "input {} is written in place, but with sizes {} and strides {} its elements overlap", position,
                target.sizes, target.strides);
    std::vector<int> sharing;
    for (int other = 0; other < std::ssize(arguments); ++other) {
      if (other == position || shares_elements(target, arguments[other])) sharing.push_back(other);
    }
    for (const Destination& earlier : destinations) {
      NVF_REQUIRE(std::ranges::count(sharing, earlier.argument) == 0,
                  "inputs {} and {} are both written in place, but they overlap", earlier.argument, position);
    }
    destinations.push_back({position, {target.strides.begin(), target.strides.end()}, target.alignment(), sharing});
  }
  return destinations;
}

}  // namespace nvfuser
