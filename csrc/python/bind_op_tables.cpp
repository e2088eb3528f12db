#include "ops/reduction_table.h"
#include "ops/structural_table.h"
#include "python/bindings.h"

namespace nvfuser::python {
namespace {

template <class Row>
py::dict by_name(std::span<const Row> rows) {
  py::dict table;
  for (const Row& row : rows) table[py::cast(row.name)] = py::cast(&row, py::return_value_policy::reference);
  return table;
}

}  // namespace

void bind_op_tables(py::module_& ops) {
  // The other traits concern only the compiler's passes.
  py::enum_<Trait>(ops, "Trait")
      .value("Moves", Trait::Moves)
      .value("View", Trait::View)
      .value("Indexed", Trait::Indexed)
      .value("Picks", Trait::Picks)
      .value("Exact", Trait::Exact)
      .value("PassesError", Trait::PassesError)
      .value("RelativeError", Trait::RelativeError)
      .value("Accumulates", Trait::Accumulates)
      .value("Sums", Trait::Sums)
      .value("Random", Trait::Random);
  py::class_<ElementwiseOp>(ops, "ElementwiseOp")
      .def_readonly("name", &ElementwiseOp::name)
      .def_readonly("arity", &ElementwiseOp::arity)
      .def_readonly("description", &ElementwiseOp::description)
      .def_readonly("torch_formula", &ElementwiseOp::torch_formula);
  py::class_<ReductionOp>(ops, "ReductionOp")
      .def_readonly("name", &ReductionOp::name)
      .def_readonly("scan_name", &ReductionOp::scan_name)
      .def_readonly("combiner_name", &ReductionOp::combiner_name)
      .def_readonly("noun", &ReductionOp::noun)
      .def_readonly("torch_formula", &ReductionOp::torch_formula)
      .def_readonly("torch_scan", &ReductionOp::torch_scan)
      .def_readonly("collective", &ReductionOp::collective)
      .def("identity_in", &ReductionOp::identity_in);
  ops.def("elementwise_ops",
          [](bool with_internal) { return by_name(with_internal ? all_elementwise_ops() : elementwise_ops()); });
  ops.def("reduction_ops", [] { return by_name(reduction_ops()); });
  ops.def("names_with", &names_with);
}

}  // namespace nvfuser::python
