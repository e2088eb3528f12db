#pragma once

// Reaches torch through DLPack's C table and through Python, never through its C++ ABI, so that one binary serves
// every version of torch.

#include <ATen/dlpack.h>

#include <functional>

#include "graph/arguments.h"
#include "python/bindings.h"

namespace nvfuser::python {

/// The arguments of one call, and the objects that they borrow from.
struct Arguments {
  std::vector<Argument> values;
  std::vector<py::object> owners;
};

/// Reads torch's tensors and Python's numbers as the arguments of a call. Use it only while holding the GIL.
class TorchReader {
 public:
  static TorchReader& instance();

  /// Flattens lists and tuples among the inputs by one level.
  Arguments read(py::handle inputs) const;
  /// Replaces `tensor` with a copy if kernels cannot read it where it is.
  Argument read_tensor(py::object& tensor, size_t position) const;
  /// Whether an input requires grad while gradients are recorded, or any input could have a forward-mode tangent.
  bool autograd_is_watching(py::handle inputs) const;
  /// It serves planning alone: tensors may be anywhere, meta included, and their data is not read.
  Arguments describe(py::handle inputs, std::vector<Shape>& storage) const;
  /// How torch lends its tensors.
  const DLPackExchangeAPI& exchange() const { return *exchange_; }
  py::handle torch_dtype(DataType dtype) const { return dtypes_[static_cast<size_t>(dtype)]; }

 private:
  TorchReader();

  Arguments read_each(py::handle inputs, const std::function<Argument(py::object&, size_t)>& read_tensor) const;
  /// Real zeros in place of a tensor that only stands for them, as some of autograd's gradients do.
  py::object zeros_like(py::handle tensor, const Argument& layout) const;
  DataType dtype_of(py::handle tensor, size_t position) const;

  py::module_ torch_;
  py::object tensor_type_;
  py::str requires_grad_{"requires_grad"};
  const DLPackExchangeAPI* exchange_ = nullptr;
  py::object is_neg_;
  py::object is_conj_;
  py::object storage_;
  py::object storage_offset_;
  py::object storage_bytes_;
  py::object is_grad_enabled_;
  py::object forward_ad_;
  py::str current_level_{"_current_level"};
  std::vector<py::object> dtypes_;
};

}  // namespace nvfuser::python
