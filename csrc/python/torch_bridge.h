#pragma once

// Reaches torch through DLPack's C table and through Python, never through its C++ ABI, so that one binary serves
// every version of torch.

#include <ATen/dlpack.h>

#include "driver/host.h"
#include "graph/arguments.h"
#include "python/bindings.h"

namespace nvfuser::python {

/// The arguments of one call, and the objects that they borrow from.
struct Arguments {
  std::vector<Argument> values;
  std::vector<py::object> owners;
};

/// Use it only while holding the GIL.
class TorchBridge final : public Host {
 public:
  static TorchBridge& instance();

  /// Flattens lists and tuples among the inputs by one level.
  Arguments read(py::handle inputs) const;
  /// Whether an input requires grad while gradients are recorded, or any input could have a forward-mode tangent.
  bool autograd_is_watching(py::handle inputs) const;
  /// For planning alone: tensors may be anywhere, meta included, and their data is not read.
  Arguments describe(py::handle inputs, std::vector<Shape>& storage) const;
  /// How torch lends its tensors.
  const DLPackExchangeAPI& exchange() const { return *exchange_; }
  /// Starts CUDA in torch if need be. Without a request: GPU 0, or the CPU if there is none.
  int device_without_tensors(std::optional<int> requested) const;

  HostTensor allocate(const TensorLayout& layout, int device) override;
  HostTensor view(void* base, const TensorLayout& layout, int64_t offset) override;
  HostTensor share(void* handle) override;
  void release(void* handle) override;
  void* current_stream(int device) override;
  void mark_written(void* handle) override;
  std::vector<HostTensor> call_library(const std::string& name, const std::vector<LibraryOperand>& operands,
                                       const std::vector<TensorLayout>& results) override;
  GeneratorState reserve_random_draws(int device, int64_t draws) override;
  void while_unlocked(const std::function<void()>& work) override;
  void show_progress(size_t done, size_t total) override;
  void log(LogLevel level, const std::string& message) override;

 private:
  TorchBridge();

  Arguments read_each(py::handle inputs, const std::function<Argument(py::object&, size_t)>& read_tensor) const;
  Argument read_tensor(py::object& tensor, size_t position) const;
  /// Real zeros in place of a tensor that only stands for them, as some of autograd's gradients do.
  py::object zeros_like(py::handle tensor, const Argument& layout) const;
  DataType dtype_of(py::handle tensor, size_t position) const;
  /// Its sizes, strides and dtype, as a tuple that the layout keeps.
  py::handle prepared(const TensorLayout& layout) const;
  HostTensor own(py::object tensor, void* data = nullptr);

  py::module_ torch_;
  py::object tensor_type_;
  py::str requires_grad_{"requires_grad"};
  const DLPackExchangeAPI* exchange_ = nullptr;
  py::object empty_strided_;
  /// What Inductor's generated code calls. It skips the dispatcher, and allocates on the current device.
  py::object quick_empty_strided_;
  py::object is_neg_;
  py::object is_conj_;
  py::object storage_;
  py::object storage_offset_;
  py::object storage_bytes_;
  py::object is_grad_enabled_;
  py::object forward_ad_;
  py::str current_level_{"_current_level"};
  py::object increment_version_;
  /// From our own Python package, found at first use.
  py::object call_library_;
  py::object next_random_state_;
  std::vector<py::object> dtypes_;
};

}  // namespace nvfuser::python
