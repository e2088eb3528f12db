#pragma once

// Torch's values as the arguments of a call.

#include "aten/host.h"

namespace c10 {
struct IValue;
}

namespace nvfuser {

template <class T>
struct ArgumentConversion<T, std::enable_if_t<std::is_base_of_v<at::Tensor, T>>> {
  static KernelArgument from(const T& tensor) { return {detail::AtenHost::instance(), tensor.unsafeGetTensorImpl()}; }
  static at::Tensor to(void* handle) { return detail::AtenHost::tensorOf(handle); }
};

template <>
struct ArgumentConversion<c10::Scalar> {
  static KernelArgument from(const c10::Scalar& number) {
    if (number.isBoolean()) return number.toBool();
    if (number.isComplex()) return std::complex<double>(number.toComplexDouble());
    if (number.isFloatingPoint()) return number.toDouble();
    if (number.type() == c10::ScalarType::UInt64) return number.toUInt64();
    return number.toLong();
  }
};

// It is a template, so that only those who use IValue pay for its header.
template <class T>
struct ArgumentConversion<T, std::enable_if_t<std::is_same_v<T, c10::IValue>>> {
  static KernelArgument from(const T& value) {
    if (value.isTensor()) return value.toTensor();
    if (value.isScalar()) return value.toScalar();
    throw Error("expected a tensor or a number, but got an IValue of kind " + value.tagKind());
  }
};

}  // namespace nvfuser
