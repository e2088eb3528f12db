#pragma once

// Users compile this, so it is C++17.

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "ir/type.h"

namespace nvfuser {

struct TensorLayout {
  DataType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  /// The host's own form of this, which it may keep here to make allocation quick.
  mutable std::shared_ptr<void> prepared;
};

enum class LogLevel : uint8_t { Info, Warning };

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

/// One of the host's tensors, or with no handle a number.
struct LibraryOperand {
  void* handle = nullptr;
  PolymorphicValue number;
};

/// A seed or an offset: a number, or if it is not known yet, an Int of rank 0 on the device.
struct GeneratorWord {
  int64_t number = 0;
  HostTensor tensor;
};

struct GeneratorState {
  GeneratorWord seed;
  GeneratorWord offset;
};

/// All that the core asks of the framework that owns the tensors. `device` is a CUDA ordinal or kCpu.
class Host {
 public:
  static constexpr int kCpu = -1;

  virtual ~Host() = default;

  /// The layout has no gaps.
  virtual HostTensor allocate(const TensorLayout& layout, int device) = 0;
  /// A view that starts `offset` elements after `base` does.
  virtual HostTensor view(void* base, const TensorLayout& layout, int64_t offset) = 0;
  /// A tensor in the memory of `spare`, which nothing will read again. It should not count as a view.
  virtual HostTensor take_over(void* spare, const TensorLayout& layout) { return view(spare, layout, 0); }
  /// Another reference to the same tensor.
  virtual HostTensor share(void* handle) = 0;
  virtual void release(void* handle) = 0;
  virtual void* current_stream(int device) = 0;
  /// Tells it that a tensor was changed in place.
  virtual void mark_written(void* /*handle*/) {}
  /// Runs an op of its own. The results have exactly these layouts.
  virtual std::vector<HostTensor> call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                               const std::vector<TensorLayout>& results);
  /// Reserves draws from the device's generator, and returns where they start.
  virtual GeneratorState reserve_random_draws(int device, int64_t draws);
  /// Runs slow work that touches no tensor, letting the host's other threads go on. It throws if the host was
  /// interrupted meanwhile.
  virtual void while_unlocked(const std::function<void()>& work) { work(); }
  /// It is called every 50 ms or so while this thread waits for the compiler. The last call has `done == total`.
  virtual void show_progress(size_t /*done*/, size_t /*total*/) {}
  /// It is called as this thread starts to tune `total` kernels, and as it finishes with each.
  virtual void show_tuning(size_t /*done*/, size_t /*total*/) {}
  /// Whether an error from one of these functions says that a device has no memory left.
  virtual bool is_out_of_memory(const std::exception& /*error*/) { return false; }
  /// By default, warnings go to stderr and the rest nowhere.
  virtual void log(LogLevel level, const std::string& message);
  /// Whether the user has asked for deterministic algorithms, which may change between calls.
  virtual bool is_deterministic() { return false; }
};

inline void HostTensor::Release::operator()(void* handle) const { host->release(handle); }

}  // namespace nvfuser
