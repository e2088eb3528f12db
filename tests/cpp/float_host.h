#pragma once

#include "driver/kernel_arguments.h"
#include "index/index_map.h"

namespace nvfuser::testing {

/// A host with Float tensors in ordinary memory, for runs on the emulator.
class FloatHost final : public TensorHost {
 public:
  /// What a handle points to.
  struct Tensor {
    std::shared_ptr<float[]> storage;
    float* data;
    Shape sizes;
    Shape strides;
  };

  /// A dense tensor that holds 0, 1, 2...
  KernelArgument counting(const Shape& sizes) {
    const HostTensor made = allocate({DataType::Float, sizes, row_major_strides(sizes)}, kCpu);
    for (int64_t i = 0; i < product(sizes); ++i) static_cast<float*>(made.data)[i] = static_cast<float>(i);
    return {*this, made.handle.get()};
  }
  static Tensor& tensor(void* handle) { return *static_cast<Tensor*>(handle); }

  HostTensor allocate(const TensorLayout& layout, int /*device*/) override {
    const auto bytes = product(layout.sizes) * dataTypeSize(layout.dtype);
    const std::shared_ptr<float[]> storage(new float[(bytes + 15) / 16 * 4]);
    return own({storage, storage.get(), layout.sizes, layout.strides});
  }
  HostTensor view(void* base, const TensorLayout& layout, int64_t offset) override {
    return own({tensor(base).storage, tensor(base).data + offset, layout.sizes, layout.strides});
  }
  HostTensor share(void* handle) override { return own(tensor(handle)); }
  void release(void* handle) override { delete &tensor(handle); }
  void* current_stream(int /*device*/) override { return stream; }
  TensorDescription describe(void* handle) override {
    const Tensor& it = tensor(handle);
    return {DataType::Float, it.sizes.size(), it.sizes.data(), it.strides.data(), it.data, kCpu};
  }
  void copy(void* /*from*/, void* /*to*/) override { throw Error("FloatHost does not copy"); }
  int default_device() override { return kCpu; }

  void* stream = nullptr;

 private:
  HostTensor own(const Tensor& made) { return {{new Tensor(made), {this}}, made.data}; }
};

}  // namespace nvfuser::testing
