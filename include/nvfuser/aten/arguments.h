#pragma once

// Torch's values as the arguments of a call, and its results as torch's tensors.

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
    return number.toLong();
  }
};

// A template, so that only those who use IValue pay for its header.
template <class T>
struct ArgumentConversion<T, std::enable_if_t<std::is_same_v<T, c10::IValue>>> {
  static KernelArgument from(const T& value) {
    if (value.isTensor()) return value.toTensor();
    if (value.isScalar()) return value.toScalar();
    throw Error("expected a tensor or a number, but got an IValue of kind " + value.tagKind());
  }
};

/// A result of a call. It is an at::Tensor, which can also be read as an element of a KernelArgumentHolder is.
class OutputTensor : public at::Tensor {
 public:
  explicit OutputTensor(at::Tensor tensor) : at::Tensor(std::move(tensor)) {}

  template <class T>
  bool is() const {
    return std::is_same_v<T, at::Tensor>;
  }
  template <class T>
  at::Tensor as() const {
    static_assert(std::is_same_v<T, at::Tensor>, "every result is a tensor, of rank 0 for a scalar");
    return *this;
  }
};

/// The results of a call. They convert to std::vector<at::Tensor> and to KernelArgumentHolder.
class OutputTensors : public std::vector<OutputTensor> {
 public:
  explicit OutputTensors(const std::vector<HostTensor>& results) {
    reserve(results.size());
    for (const HostTensor& result : results) emplace_back(detail::AtenHost::tensorOf(result.handle.get()));
  }

  operator std::vector<at::Tensor>() const { return {begin(), end()}; }
};

}  // namespace nvfuser
