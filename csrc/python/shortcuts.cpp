// The warm call of `fuse` with plain arguments, which makes a key of them, checks a trace's guards and runs it.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>

#include "python/native_function.h"
#include "python/torch_reader.h"

namespace nvfuser::python {
namespace {

/// The arguments of one call, with the keyword arguments last, and the words that describe them.
class PlainCall {
 public:
  /// It is plain if each argument is None, a real number, a distinct, dense, real tensor of no subclass, or a class or
  /// an object of Python's making. Guards check those two.
  bool read(PyObject* args, PyObject* kwargs) {
    if (!std::ranges::all_of(items_of(args), [&](PyObject* each) { return add_argument(each); })) return false;
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(kwargs, &position, &name, &value) != 0;) {
      if (!add_name(name) || !add_argument(value)) return false;
    }
    own_ = {argument_count_, tensor_count_, word_count_};
    return true;
  }

  /// Puts the tensors that the objects hold after the arguments, in place of any that were there.
  bool hold(PyObject* tensors) {
    std::tie(argument_count_, tensor_count_, word_count_) = own_;
    return std::ranges::all_of(items_of(tensors), [&](PyObject* each) { return add_argument(each); }) &&
           tensor_count_ - std::get<1>(own_) == items_of(tensors).size();
  }

  bool has_objects() const { return has_objects_; }

  /// Bytes that are equal for the same names and numbers, and for tensors of equal sizes, strides, dtypes, devices and
  /// `requires_grad`.
  PyObject* key() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_), word_count_ * sizeof(int64_t));
  }

  /// Lists all the arguments, or only the tensors.
  PyObject* list(bool only_tensors) const {
    const std::span given = only_tensors ? std::span(tensors_, tensor_count_) : std::span(arguments_, argument_count_);
    PyObject* list = PyList_New(std::ssize(given));
    for (size_t i = 0; list && i < given.size(); ++i) PyList_SET_ITEM(list, i, Py_NewRef(given[i]));
    return list;
  }

 private:
  static constexpr size_t kMostArguments = 64;  // telling tensors apart is quadratic
  static constexpr size_t kMostWords = 1024;
  /// What starts a description. For a tensor, that is its rank.
  enum Tag : int8_t { kNone = -1, kBool = -2, kFloat = -3, kInt = -4, kName = -5, kObject = -6 };

  bool add(std::span<const int64_t> words) {
    if (word_count_ + words.size() > kMostWords) return false;
    word_count_ = std::ranges::copy(words, words_ + word_count_).out - words_;
    return true;
  }

  bool add(Tag tag, int64_t bits) { return add(std::array<int64_t, 2>{tag, bits}); }

  bool add_name(PyObject* name) {
    if (!PyUnicode_CheckExact(name) || !PyUnicode_IS_ASCII(name)) return false;
    const Py_ssize_t length = PyUnicode_GET_LENGTH(name);
    const size_t count = length / sizeof(int64_t) + 1;
    if (!add(kName, length) || word_count_ + count > kMostWords) return false;
    words_[word_count_ + count - 1] = 0;
    std::memcpy(words_ + word_count_, PyUnicode_DATA(name), length);
    word_count_ += count;
    return true;
  }

  bool add_argument(PyObject* argument) {
    static const py::handle tensor_type = py::object(py::module_::import("torch").attr("Tensor")).release();
    static const py::handle parameter_type = py::object(py::module_::import("torch.nn").attr("Parameter")).release();
    if (argument_count_ == kMostArguments) return false;
    arguments_[argument_count_++] = argument;
    const py::handle type = py::type::handle_of(argument);
    if (type.is(tensor_type) || type.is(parameter_type)) return add_tensor(argument);
    if (argument == Py_None) return add(kNone, 0);
    if (PyBool_Check(argument)) return add(kBool, argument == Py_True ? 1 : 0);
    if (PyFloat_CheckExact(argument)) return add(kFloat, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(argument)));
    if (!PyLong_CheckExact(argument)) return add_object(argument);
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(argument, &overflow);
    return overflow == 0 && add(kInt, integer);
  }

  bool add_object(PyObject* object) {
    has_objects_ = true;
    if (PyType_Check(object)) return add(kObject, reinterpret_cast<int64_t>(object));
    PyTypeObject* type = Py_TYPE(object);
    return PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0 && add(kObject, reinterpret_cast<int64_t>(type));
  }

  bool add_tensor(PyObject* tensor) {
    static const py::handle requires_grad_name = PyUnicode_InternFromString("requires_grad");
    if (std::ranges::count(tensors_, tensors_ + tensor_count_, tensor) > 0) return false;
    tensors_[tensor_count_++] = tensor;
    const bool requires_grad = py::getattr(tensor, requires_grad_name).ptr() == Py_True;
    DLTensor view{};
    if (TorchReader::instance().exchange().dltensor_from_py_object_no_sync(tensor, &view) != 0) {
      PyErr_Clear();
      return false;
    }
    const auto rank = static_cast<size_t>(view.ndim);
    if (view.dtype.code == kDLComplex || !add(std::array<int64_t, 1>{view.ndim}) || !add({view.shape, rank}) ||
        !add({view.strides, rank}))
      return false;
    // DLPack gives torch's integers of fewer bits the codes of bytes. Each dtype is one object, which never dies.
    const int64_t dtype = view.dtype.bits == 8 ? reinterpret_cast<int64_t>(py::getattr(tensor, "dtype").ptr())
                                               : std::bit_cast<uint32_t>(view.dtype);
    return add(std::array<int64_t, 3>{dtype, std::bit_cast<int64_t>(view.device), requires_grad ? 1 : 0});
  }

  size_t argument_count_ = 0;
  size_t tensor_count_ = 0;
  size_t word_count_ = 0;
  /// Those three counts, without the tensors that the objects hold.
  std::tuple<size_t, size_t, size_t> own_;
  bool has_objects_ = false;
  PyObject* arguments_[kMostArguments];
  PyObject* tensors_[kMostArguments];
  int64_t words_[kMostWords];
};

/// Takes `args` and `kwargs`, and returns NotImplemented unless a shortcut serves them.
struct TakeShortcut {
  static constexpr const char* kName = "take_shortcut";
  static constexpr int kArity = 2;

  /// It maps each key to a tuple of `nvfuser._backend.fuse.versions.Shortcut`.
  PyObject* shortcuts;
  /// For calls with objects, it lists pairs: a function that fetches the tensors that those hold, and such a map.
  PyObject* holdings;

  PyObject* operator()(PyObject* const* arguments) const {
    if (!PyTuple_Check(arguments[0]) || !PyDict_Check(arguments[1]))
      return PyErr_Format(PyExc_TypeError, "%s takes a tuple and a dict", kName);
    PlainCall call;
    if (!call.read(arguments[0], arguments[1])) Py_RETURN_NOTIMPLEMENTED;
    if (!call.has_objects())
      return look_up(shortcuts, call, PyDict_GET_SIZE(arguments[1]) == 0 ? arguments[0] : nullptr);
    PyObject* leaves = call.list(false);
    PyObject* result = leaves ? Py_NewRef(Py_NotImplemented) : nullptr;
    // Another thread may change the list meanwhile.
    for (Py_ssize_t i = 0; result == Py_NotImplemented && i < PyList_GET_SIZE(holdings); ++i) {
      Py_DECREF(result);
      PyObject* holding = Py_NewRef(PyList_GET_ITEM(holdings, i));
      result = look_up_with(holding, call, leaves);
      Py_DECREF(holding);
    }
    Py_XDECREF(leaves);
    return result;
  }

  static PyObject* look_up_with(PyObject* holding, PlainCall& call, PyObject* leaves) {
    if (!PyTuple_Check(holding) || PyTuple_GET_SIZE(holding) != 2 || !PyDict_Check(PyTuple_GET_ITEM(holding, 1)))
      return PyErr_Format(PyExc_TypeError, "expected a function and a dict, but got %R", holding);
    PyObject* held = PyObject_CallOneArg(PyTuple_GET_ITEM(holding, 0), leaves);
    if (!held) return nullptr;
    const bool is_plain = PyList_Check(held) && call.hold(held);
    PyObject* result = is_plain ? look_up(PyTuple_GET_ITEM(holding, 1), call, nullptr) : Py_NewRef(Py_NotImplemented);
    Py_DECREF(held);
    return result;
  }

  /// `all` has the call's arguments, or is null if no sequence has them yet.
  static PyObject* look_up(PyObject* table, const PlainCall& call, PyObject* all) {
    PyObject* key = call.key();
    if (!key) return nullptr;
    // Another thread may replace the entry meanwhile.
    PyObject* candidates = Py_XNewRef(PyDict_GetItem(table, key));
    Py_DECREF(key);
    if (!candidates) Py_RETURN_NOTIMPLEMENTED;
    PyObject* leaves = all ? Py_NewRef(all) : call.list(false);
    PyObject* result = leaves ? run_first_that_fits(candidates, leaves, call) : nullptr;
    Py_XDECREF(leaves);
    Py_DECREF(candidates);
    return result;
  }

  static PyObject* run_first_that_fits(PyObject* candidates, PyObject* leaves, const PlainCall& call) {
    if (!PyTuple_Check(candidates)) return PyErr_Format(PyExc_TypeError, "expected a tuple of shortcuts");
    for (PyObject* shortcut : items_of(candidates)) {
      if (!PyTuple_Check(shortcut) || PyTuple_GET_SIZE(shortcut) != 3)
        return PyErr_Format(PyExc_TypeError, "expected a shortcut, but got %R", shortcut);
      PyObject* changed = PyObject_CallOneArg(PyTuple_GET_ITEM(shortcut, 0), leaves);
      if (!changed) return nullptr;
      const bool fits = changed == Py_None;
      Py_DECREF(changed);
      if (fits) return pass(pass(call.list(true), PyTuple_GET_ITEM(shortcut, 1)), PyTuple_GET_ITEM(shortcut, 2));
    }
    Py_RETURN_NOTIMPLEMENTED;
  }

  /// It takes over the reference to `value`, which is null after an error.
  static PyObject* pass(PyObject* value, PyObject* function) {
    PyObject* result = value ? PyObject_CallOneArg(function, value) : nullptr;
    Py_XDECREF(value);
    return result;
  }
};

py::object shortcut_key(const py::tuple& args, const py::dict& kwargs, const py::list& held) {
  PlainCall call;
  if (!call.read(args.ptr(), kwargs.ptr()) || !call.hold(held.ptr())) return py::none();
  return checked(call.key());
}

}  // namespace

void bind_shortcuts(py::module_& module) {
  module.def("shortcut_key", &shortcut_key);
  module.def("load_shortcuts", [](const py::dict& shortcuts, const py::list& holdings) {
    Owners owners;
    const TakeShortcut take{owners.keep(shortcuts), owners.keep(holdings)};
    return native_function(take, owners);
  });
}

}  // namespace nvfuser::python
