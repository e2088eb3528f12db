#pragma once

// The functions on the path of every warm call are builtins that skip pybind11's dispatcher.
//
// They count references by hand. At exit, Python ends a daemon thread by unwinding it, and a destructor would then
// free objects without the GIL.

#include <memory>
#include <span>

#include "python/bindings.h"

namespace nvfuser::python {

/// Keeps alive the objects that a native function points to.
class Owners {
 public:
  PyObject* keep(py::handle object) {
    objects_.append(object);
    return object.ptr();
  }
  /// It is a tuple, since the garbage collector can follow it, and never empties it while the function lives.
  py::tuple frozen() const { return {objects_}; }

 private:
  py::list objects_;
};

/// Returns the items of a list or a tuple.
inline std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

/// Room for some values, which is on the stack if they are few. It starts uninitialised.
template <class T, size_t kFew>
class Scratch {
 public:
  explicit Scratch(size_t size) : many_(size > kFew ? new T[size] : nullptr) {}
  T* data() { return many_ ? many_.get() : few_; }

 private:
  T few_[kFew];
  std::unique_ptr<T[]> many_;
};

/// A builtin that takes `Body::kArity` arguments. `body` returns a new reference, or null with an error set.
template <class Body>
py::object native_function(Body body, const Owners& owners) {
  const auto call = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    if (count != Body::kArity)
      return PyErr_Format(PyExc_TypeError, "%s takes %d arguments, but got %zd", Body::kName, Body::kArity, count);
    try {
      return (*static_cast<const Body*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(self, 0), nullptr)))(arguments);
    } catch (const std::exception&) {
      py::detail::try_translate_exceptions();
      return nullptr;
    }
  };
  static PyMethodDef definition{Body::kName, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                                METH_FASTCALL, nullptr};
  const py::capsule held(new Body(std::move(body)), [](void* each) { delete static_cast<Body*>(each); });
  return checked(PyCFunction_New(&definition, py::make_tuple(held, owners.frozen()).ptr()));
}

}  // namespace nvfuser::python
