#pragma once

// The arguments of a call from C++. Tensors are opaque here: an adapter such as aten/host.h gives them meaning.

#include <initializer_list>
#include <iterator>
#include <type_traits>

#include "driver/host.h"
#include "support/exceptions.h"

namespace nvfuser {

/// Where a tensor is now. It borrows the sizes and strides.
struct TensorDescription {
  DataType dtype;
  size_t rank;
  const int64_t* sizes;
  const int64_t* strides;
  void* data;
  int device;
  /// It is set if the tensor cannot be read where it is. The other fields then describe this copy.
  HostTensor copy;
};

/// A host whose tensors C++ callers pass.
class TensorHost : public Host {
 public:
  /// Refuses a tensor that kernels cannot read.
  virtual TensorDescription describe(void* handle) = 0;
  virtual void copy(void* from, void* to) = 0;
  /// Returns the device of a call without tensors.
  virtual int default_device() = 0;
};

/// An adapter specialises this with `static KernelArgument from(const T&)`, and for tensors `static T to(void*
/// handle)`.
template <class T, class = void>
struct ArgumentConversion {};

/// A number, or a reference to a tensor.
class KernelArgument {
 public:
  KernelArgument(const PolymorphicValue& number) : number_(number) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  KernelArgument(T number)
      : number_(static_cast<std::conditional_t<std::is_floating_point_v<T>, double,
                                               std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>>>(number)) {
    if (std::is_unsigned_v<T> && is<int64_t>() && as<int64_t>() < 0)
      throw Error("expected an integer that fits in int64_t, but got " + std::to_string(number));
  }
  template <class T>
  KernelArgument(std::complex<T> number) : number_(std::complex<double>(number)) {}
  template <class T, class = decltype(&ArgumentConversion<T>::from)>
  KernelArgument(const T& value) : KernelArgument(ArgumentConversion<T>::from(value)) {}
  /// Takes a reference of its own.
  KernelArgument(TensorHost& host, void* handle)
      : host_(&host), tensor_(std::make_shared<HostTensor>(host.share(handle))) {}

  /// Both are null for a number.
  TensorHost* host() const { return host_; }
  void* handle() const { return tensor_ ? tensor_->handle.get() : nullptr; }
  const PolymorphicValue& number() const { return number_; }

  /// `T` is a tensor type, bool, int64_t, double or std::complex<double>.
  template <class T>
  bool is() const {
    if constexpr (kIsNumber<T>) {
      return !tensor_ && std::holds_alternative<T>(number_);
    } else {
      return tensor_ != nullptr;
    }
  }
  template <class T>
  T as() const {
    if (!is<T>())
      throw Error("as: the argument is " + (tensor_ ? "a tensor" : toString(number_)) + ", not of the type asked for");
    if constexpr (kIsNumber<T>) {
      return std::get<T>(number_);
    } else {
      return ArgumentConversion<T>::to(handle());
    }
  }

 private:
  template <class T>
  static constexpr bool kIsNumber = std::is_arithmetic_v<T> || std::is_same_v<T, std::complex<double>>;

  PolymorphicValue number_;
  TensorHost* host_ = nullptr;
  std::shared_ptr<HostTensor> tensor_;
};

/// It is made from braces, or from any container of tensors and numbers.
class KernelArgumentHolder {
  template <class Range>
  using IfArguments =
      std::enable_if_t<std::is_convertible_v<decltype(*std::begin(std::declval<const Range&>())), KernelArgument>>;

 public:
  KernelArgumentHolder() = default;
  KernelArgumentHolder(std::initializer_list<KernelArgument> arguments) : arguments_(arguments) {}
  template <class Range, class = IfArguments<Range>>
  KernelArgumentHolder(const Range& arguments) : arguments_(std::begin(arguments), std::end(arguments)) {}

  void push(KernelArgument argument) { arguments_.push_back(std::move(argument)); }
  template <class Range, class = IfArguments<Range>>
  void push(const Range& arguments) {
    const KernelArgumentHolder more(arguments);
    arguments_.insert(arguments_.end(), more.arguments_.begin(), more.arguments_.end());
  }
  size_t size() const { return arguments_.size(); }
  bool empty() const { return arguments_.empty(); }
  const KernelArgument& operator[](size_t position) const { return arguments_.at(position); }
  auto begin() const { return arguments_.begin(); }
  auto end() const { return arguments_.end(); }

 private:
  std::vector<KernelArgument> arguments_;
};

}  // namespace nvfuser
