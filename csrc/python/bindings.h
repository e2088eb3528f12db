#pragma once

#include <pybind11/complex.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ir/fusion.h"

namespace pybind11::detail {

/// The Python object for a node keeps the node's fusion alive.
template <class Node>
struct type_caster<Node, std::enable_if_t<std::is_base_of_v<nvfuser::Statement, Node>>> : type_caster_base<Node> {
  static handle cast(const Node* node, return_value_policy /*policy*/, handle /*parent*/) {
    if (!node) return none().release();
    const object owner = pybind11::cast(node->fusion(), return_value_policy::reference);
    return type_caster_base<Node>::cast(node, return_value_policy::reference_internal, owner);
  }
};

}  // namespace pybind11::detail

namespace nvfuser::python {

namespace py = pybind11;

template <class Node, class... Bases>
using NodeClass = py::class_<Node, Bases..., std::unique_ptr<Node, py::nodelete>>;

void bind_ir(py::module_& module);
void bind_id_model(py::module_& module);
void bind_ops(py::module_& module);
void bind_runtime(py::module_& module);
void bind_schedule(py::module_& module);
void bind_schedulers(py::module_& module);

/// Nothing if it is not a bool, int, float or complex, or something that acts as one.
std::optional<PolymorphicValue> to_number(py::handle object);

}  // namespace nvfuser::python
