#pragma once

#include <pybind11/complex.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ir/fusion.h"

namespace nvfuser::python {

/// Names the Python class for one kind of Expr. Its objects hold an Expr, so none of this type is ever made.
template <OpKind Kind>
struct ExprClass {};

}  // namespace nvfuser::python

template <>
struct pybind11::polymorphic_type_hook<nvfuser::Expr> {
  static const void* get(const nvfuser::Expr* expr, const std::type_info*& type) {
    using enum nvfuser::OpKind;
    type = expr ? class_among<Split, Merge, Broadcast, Reshape, Squeeze>(expr->kind()) : nullptr;
    return expr;
  }

 private:
  template <nvfuser::OpKind... Kinds>
  static const std::type_info* class_among(nvfuser::OpKind kind) {
    const std::type_info* found = nullptr;
    ((found = kind == Kinds ? &typeid(nvfuser::python::ExprClass<Kinds>) : found), ...);
    return found;
  }
};

namespace pybind11::detail {

/// Whether it is a class of our namespace, which only its name can tell. So a class that is bound later is covered.
template <class T>
constexpr bool is_nvfuser_class() {
  return std::is_class_v<T> && std::string_view(__PRETTY_FUNCTION__).find("T = nvfuser::") != std::string_view::npos;
}
static_assert(is_nvfuser_class<nvfuser::Fusion>() && !is_nvfuser_class<std::vector<nvfuser::Fusion>>());

template <class T>
struct type_caster<T, std::enable_if_t<is_nvfuser_class<T>()>> : type_caster_base<T> {
  /// pybind11 would make a null pointer of None, even for `self`. A parameter that takes None is a std::optional.
  bool load(handle source, bool convert) { return !source.is_none() && type_caster_base<T>::load(source, convert); }

  using type_caster_base<T>::cast;

  /// The Python object for a node keeps the node's fusion alive.
  static handle cast(const T* object, return_value_policy policy, handle parent) {
    if constexpr (std::is_base_of_v<nvfuser::Statement, T>) {
      if (!object) return none().release();
      const auto owner = pybind11::cast(object->fusion(), return_value_policy::reference);
      return type_caster_base<T>::cast(object, return_value_policy::reference_internal, owner);
    }
    return type_caster_base<T>::cast(object, policy, parent);
  }
};

}  // namespace pybind11::detail

namespace nvfuser::python {

namespace py = pybind11;

template <class Node, class... Bases>
using NodeClass = py::class_<Node, Bases..., std::unique_ptr<Node, py::nodelete>>;

void bind_analyses(py::module_& module);
void bind_disk_cache(py::module_& module);
void bind_kernel_packs(py::module_& module);
void bind_driver(py::module_& module);
void bind_errors(py::module_& module);
void bind_executor(py::module_& module);
void bind_guards(py::module_& module);
void bind_ir(py::module_& module);
void bind_id_model(py::module_& module);
void bind_matmul_params(py::module_& module);
void bind_op_tables(py::module_& ops);
void bind_ops(py::module_& module);
void bind_options(py::module_& module);
void bind_runs(py::module_& module);
void bind_schedule(py::module_& module);
void bind_schedulers(py::module_& module);
void bind_shortcuts(py::module_& module);
void bind_steps(py::module_& module);

/// Takes the result of a function of Python's C API, or throws its error.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

/// Returns nothing unless the object is a bool, int, float or complex, or acts as one.
std::optional<PolymorphicValue> to_number(py::handle object);

}  // namespace nvfuser::python
