#pragma once

#include "driver/compiling.h"
#include "driver/stream_timer.h"
#include "graph/arguments.h"
#include "kernel/cuda_printer.h"
#include "support/lru_cache.h"
#include "target/target.h"

namespace nvfuser {

struct Stream {
  void* handle = nullptr;
  /// What is launched goes into a graph, which may run it at any later time.
  bool is_capturing = false;
  /// In a green context, these are its SMs and the largest cluster that they take. Otherwise both are 0.
  int16_t sm_count = 0;
  int16_t cluster_size = 0;
};

using Launcher =
    std::function<void(const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters, Stream stream)>;

struct CompiledKernel {
  /// These hold the kernel alone, and the kernel with the device functions that it uses.
  std::string text;
  std::string source;
  Binary binary;
  Launcher launch;
  TensorMapEncoder encode = nullptr;
};

/// Something that kernels are compiled for and run on: a GPU, or the emulator.
class Device {
 public:
  Device(int index, const Target& target) : index_(index), target_(target) {}
  virtual ~Device() = default;

  /// The CUDA ordinal, or Argument::kCpu.
  int index() const { return index_; }
  const Target& target() const { return target_; }

  /// What kernels are planned for: its own target, unless a kernel pack was built for one that is like it.
  virtual Target planned_target() const { return target_; }
  /// The part of that which work on this stream may use.
  Target target_of(Stream stream) const;
  /// The stream that the host is working on. The device must be active.
  virtual Stream current_stream(Host& /*host*/) const { return {}; }

  /// Each kernel is taken from memory, from the embedded ones, from a pack or from disk, or else compiled. Compiling
  /// runs in parallel, with the host unlocked.
  std::vector<std::shared_ptr<const CompiledKernel>> kernels_for(std::span<const kir::PrintedKernel* const> printed,
                                                                 Host& host, DebugInfo debug = DebugInfo::None);

  /// The result is empty if a kernel that is found nowhere can be compiled.
  std::string why_no_compiling() const { return compiler(DebugInfo::None).why_unavailable(); }
  /// Whether `kernels_for` would not have to compile the kernel with this text.
  bool has_built(const std::string& text);

  /// Drops those in memory, as if newer ones had pushed them out.
  void forget_kernels() { kernels_.clear(); }

  /// Makes it this thread's device for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> activate() { return nullptr; }
  /// The result is null if kernels cannot be launched.
  virtual std::unique_ptr<StreamTimer> timer(Stream /*stream*/) const { return nullptr; }
  /// Sees memory that was just allocated for a kernel to fill.
  virtual void on_allocation(void* /*data*/, const TensorLayout& /*layout*/) const {}

 protected:
  /// By default, kernels are cubins for the target.
  virtual Compiler compiler(DebugInfo debug) const;
  /// By default, kernels cannot be launched.
  virtual Launcher load(const std::string& name, const Binary& binary) const;
  virtual TensorMapEncoder tensor_map_encoder() const { return nullptr; }
  /// Returns null if the device cannot run what nvcc built. Otherwise it fills `binary`.
  virtual Launcher load_embedded(const std::string& name, std::string_view fatbin, Binary& binary) const;

 private:
  static constexpr size_t kKernelsKept = 2048;

  std::shared_ptr<const CompiledKernel> kept_or_embedded(const kir::PrintedKernel& kernel);

  int index_;
  Target target_;
  /// The key is a kernel's text, after a mark if it has debug information.
  LruCache<std::string, CompiledKernel> kernels_{kKernelsKept};
};

}  // namespace nvfuser
