#pragma once

// The results of a call, which serve both as torch's tensors and as the elements of a KernelArgumentHolder.

#include "aten/host.h"

namespace nvfuser {

/// An at::Tensor that also has `is` and `as`.
class OutputTensor : public at::Tensor {
 public:
  OutputTensor() = default;
  OutputTensor(at::Tensor tensor) : at::Tensor(std::move(tensor)) {}

  template <class T>
  bool is() const {
    return std::is_same_v<T, at::Tensor>;
  }
  template <class T>
  const at::Tensor& as() const {
    static_assert(std::is_same_v<T, at::Tensor>, "every result is a tensor, of rank 0 for a scalar");
    return *this;
  }
  template <class T>
  at::Tensor& as() {
    return const_cast<at::Tensor&>(std::as_const(*this).template as<T>());
  }
};

/// It converts to std::vector<at::Tensor>, at::TensorList and KernelArgumentHolder.
class OutputTensors : public std::vector<OutputTensor> {
 public:
  OutputTensors() = default;
  OutputTensors(const std::vector<at::Tensor>& tensors) : vector(tensors.begin(), tensors.end()) {}
  explicit OutputTensors(const std::vector<HostTensor>& results) {
    reserve(results.size());
    for (const HostTensor& result : results) emplace_back(detail::AtenHost::tensorOf(result.handle.get()));
  }

  operator std::vector<at::Tensor>() const { return {begin(), end()}; }
  operator at::TensorList() const {
    static_assert(sizeof(OutputTensor) == sizeof(at::Tensor));
    return {data(), size()};
  }
};

namespace detail {

/// What pybind11 is to take T for.
template <class T>
using ResultAsPlain = std::conditional_t<std::is_same_v<T, OutputTensor>, at::Tensor, std::vector<OutputTensor>>;

}  // namespace detail
}  // namespace nvfuser

// Lets a bound function return results. Declared as pybind11 declares it, so that it may be included later, or never.
namespace pybind11 __attribute__((visibility("hidden"))) {
  namespace detail {

  template <class T, class Enabled>
  class type_caster;

  template <class T>
  class type_caster<
      T, std::enable_if_t<std::is_same_v<T, nvfuser::OutputTensor> || std::is_same_v<T, nvfuser::OutputTensors>>>
      : public type_caster<nvfuser::detail::ResultAsPlain<T>, void> {};

  }  // namespace detail
}  // namespace pybind11
