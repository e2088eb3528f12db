#include <algorithm>
#include <array>
#include <bit>

#include "python/torch_bridge.h"

namespace nvfuser::python {
namespace {

/// The kind and the bits of None, a bool, an int or a float. The kind is negative, unlike a tensor's rank.
std::optional<std::array<int64_t, 2>> words_of_constant(PyObject* object) {
  if (object == Py_None) return {{-1, 0}};
  if (PyBool_Check(object)) return {{-2, object == Py_True ? 1 : 0}};
  if (PyFloat_CheckExact(object)) return {{-3, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object))}};
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow != 0) return std::nullopt;
  return {{-4, integer}};
}

/// Bytes that are equal for the same numbers, and tensors of equal sizes, strides, dtypes, devices and
/// `requires_grad`. None unless each is None, a real number, or a distinct, dense, real tensor, of no subclass.
py::object key_of_plain_arguments(const py::tuple& arguments) {
  static const py::handle tensor_type = py::object(py::module_::import("torch").attr("Tensor")).release();
  static const py::handle parameter_type = py::object(py::module_::import("torch.nn").attr("Parameter")).release();
  static const py::handle requires_grad_name = py::str("requires_grad").release();
  constexpr size_t kMostArguments = 16;  // telling tensors apart is quadratic
  const std::span items(PySequence_Fast_ITEMS(arguments.ptr()), arguments.size());
  if (items.size() > kMostArguments) return py::none();
  std::vector<int64_t> words;
  words.reserve(12 * items.size());
  for (PyObject* item : items) {
    const py::handle type = py::type::handle_of(item);
    if (!type.is(tensor_type) && !type.is(parameter_type)) {
      const auto constant = words_of_constant(item);
      if (!constant) return py::none();
      words.insert(words.end(), constant->begin(), constant->end());
      continue;
    }
    if (std::ranges::count(items, item) > 1) return py::none();
    DLTensor view{};
    if (TorchBridge::instance().exchange().dltensor_from_py_object_no_sync(item, &view) != 0) {
      PyErr_Clear();
      return py::none();
    }
    if (view.dtype.code == kDLComplex) return py::none();
    const bool requires_grad = py::getattr(item, requires_grad_name).ptr() == Py_True;
    // DLPack gives torch's integers of fewer bits the codes of bytes. Each dtype is one object, which never dies.
    const int64_t dtype = view.dtype.bits == 8 ? reinterpret_cast<int64_t>(py::getattr(item, "dtype").ptr())
                                               : std::bit_cast<uint32_t>(view.dtype);
    words.insert(words.end(),
                 {view.ndim, dtype, view.device.device_type, view.device.device_id, requires_grad ? 1 : 0});
    words.insert(words.end(), view.shape, view.shape + view.ndim);
    words.insert(words.end(), view.strides, view.strides + view.ndim);
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

}  // namespace

void bind_fuse(py::module_& module) { module.def("key_of_plain_arguments", &key_of_plain_arguments); }

}  // namespace nvfuser::python
