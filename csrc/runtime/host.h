#pragma once

#include <functional>
#include <memory>

#include "passes/arguments.h"

namespace nvfuser {

struct TensorLayout {
  DataType dtype;
  Shape sizes;
  Shape strides;
  /// The host's own form of this, which it may keep here to make allocation quick.
  mutable std::shared_ptr<void> prepared;
};

class Host;

/// A reference to one of the host's tensors.
struct HostTensor {
  struct Release {
    Host* host;
    void operator()(void* handle) const;
  };

  std::unique_ptr<void, Release> handle;
  void* data = nullptr;
};

/// All that the core asks of the framework that owns the tensors. `device` is a CUDA ordinal or Argument::kCpu.
class Host {
 public:
  virtual ~Host() = default;

  /// The layout has no gaps.
  virtual HostTensor allocate(const TensorLayout& layout, int device) = 0;
  /// A view that starts `offset` elements after `base` does.
  virtual HostTensor view(void* base, const TensorLayout& layout, int64_t offset) = 0;
  /// Another reference to the same tensor.
  virtual HostTensor share(void* handle) = 0;
  virtual void release(void* handle) = 0;
  virtual void* current_stream(int device) = 0;
  /// Tells it that a tensor was changed in place.
  virtual void mark_written(void* /*handle*/) {}
  /// Runs an op of its own, on the handles and scalars of `operands`. The results have exactly these layouts.
  virtual std::vector<HostTensor> call_library(const std::string& name, std::span<const Argument> operands,
                                               std::span<const TensorLayout> results);
  /// Reserves draws from the device's generator, and appends its seed and offset: two integers, or two tensors that
  /// hold them, which the result keeps alive.
  virtual std::vector<HostTensor> reserve_random_draws(int device, int64_t draws, std::vector<Argument>& arguments);
  /// Runs slow work that touches no tensor, letting the host's other threads go on.
  virtual void while_unlocked(const std::function<void()>& work) { work(); }
};

inline void HostTensor::Release::operator()(void* handle) const { host->release(handle); }

}  // namespace nvfuser
