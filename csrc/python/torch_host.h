#pragma once

#include "driver/host.h"
#include "python/torch_reader.h"

namespace nvfuser::python {

/// What the core asks of torch in a Python process. Use it only while holding the GIL.
class TorchHost final : public Host {
 public:
  static TorchHost& instance();

  /// Starts CUDA in torch if need be. Without a request it returns GPU 0, or the CPU if there is none.
  int device_without_tensors(std::optional<int> requested) const;

  HostTensor allocate(const TensorLayout& layout, int device) override;
  HostTensor view(void* base, const TensorLayout& layout, int64_t offset) override;
  HostTensor take_over(void* spare, const TensorLayout& layout) override;
  HostTensor share(void* handle) override;
  void release(void* handle) override;
  void* current_stream(int device) override;
  void mark_written(void* handle) override;
  std::vector<HostTensor> call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                       const std::vector<TensorLayout>& results) override;
  GeneratorState reserve_random_draws(int device, int64_t draws) override;
  void while_unlocked(const std::function<void()>& work) override;
  void show_progress(size_t done, size_t total) override;
  void show_tuning(size_t done, size_t total) override;
  bool is_out_of_memory(const std::exception& error) override;
  void log(LogLevel level, const std::string& message) override;
  bool is_deterministic() override { return deterministic_algorithms_().cast<bool>(); }

 private:
  TorchHost();

  /// Its sizes, strides and dtype, as a tuple that the layout keeps.
  py::handle prepared(const TensorLayout& layout) const;
  HostTensor own(py::object tensor, void* data = nullptr);

  const TorchReader& reader_;
  py::module_ torch_;
  py::object empty_strided_;
  /// What Inductor's generated code calls. It skips the dispatcher, and allocates on the current device.
  py::object quick_empty_strided_;
  /// Inductor reuses its buffers with this. The result has no base and a version of its own.
  py::object reinterpret_;
  py::object increment_version_;
  py::object deterministic_algorithms_ = torch_.attr("_C").attr("_get_deterministic_algorithms");
  /// These come from our own Python package, and are found at first use.
  py::object call_library_;
  py::object next_random_state_;
};

}  // namespace nvfuser::python
