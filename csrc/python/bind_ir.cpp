#include <array>

#include "ir/fusion_guard.h"
#include "python/bindings.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

template <class Node, class... Bases>
using NodeClass = py::class_<Node, Bases..., std::unique_ptr<Node, py::nodelete>>;

void bind_enums(py::module_& module) {
  py::enum_<DataType> data_type(module, "DataType");
  for (const DataTypeInfo& info : dataTypes()) data_type.value(info.name, info.type);
  data_type.value("Null", DataType::Null);
  module.def("torch_name", [](DataType dtype) { return typeInfo(dtype).torch_name; });

  py::enum_<ParallelType> parallel_type(module, "ParallelType");
  constexpr std::array names = {"serial",  "unroll", "vectorize", "block_x", "block_y",
                                "block_z", "grid_x", "grid_y",    "grid_z"};
  for (size_t i = 0; i < names.size(); ++i) parallel_type.value(names[i], static_cast<ParallelType>(i));
}

void bind_nodes(py::module_& module) {
  NodeClass<Statement>(module, "Statement").def("name", &Statement::name).def("__repr__", &Statement::toString);
  NodeClass<Val, Statement> val(module, "Val");
  NodeClass<Expr, Statement>(module, "Expr")
      .def("op_name", &Expr::opName)
      .def("inputs", &Expr::inputs)
      .def("outputs", &Expr::outputs)
      .def("attributes", &Expr::attributes);
  val.def("dtype", &Val::dtype)
      .def("value", &Val::value)
      .def("is_tensor", &Val::isA<TensorView>)
      .def("definition", &Val::definition)
      .def("uses", &Val::uses);
  NodeClass<IterDomain, Val>(module, "IterDomain")
      .def("extent", &IterDomain::extent)
      .def("is_reduction", &IterDomain::isReduction)
      .def("parallelize", &IterDomain::parallelize, "parallel_type"_a);
  NodeClass<TensorView, Val>(module, "TensorView")
      .def_property_readonly("ndim", &TensorView::rank)
      .def("has_allocation", &TensorView::hasAllocation)
      .def("memory_order", &TensorView::memoryOrder)
      .def("axis", &TensorView::axis, "index"_a)
      .def("split", &TensorView::split, "axis"_a, "factor"_a, "inner_split"_a = true)
      .def("merge", py::overload_cast<int64_t, int64_t>(&TensorView::merge), "axis_o"_a, "axis_i"_a)
      .def("reorder", &TensorView::reorder, "old2new"_a)
      .def("rfactor", &TensorView::rFactor, "axes"_a);
}

}  // namespace

void bind_ir(py::module_& module) {
  bind_enums(module);
  bind_nodes(module);
  py::class_<Fusion>(module, "Fusion")
      .def(py::init<>())
      .def("inputs", &Fusion::inputs)
      .def("outputs", &Fusion::outputs)
      .def("exprs", &Fusion::exprs)
      .def("add_input", &Fusion::addInput, "input"_a)
      .def("add_output", &Fusion::addOutput, "output"_a)
      .def("add_update", &Fusion::addUpdate, "value"_a, "input"_a)
      .def("updates",
           [](const Fusion& fusion) {
             std::vector<std::pair<Val*, TensorView*>> updates;
             updates.reserve(fusion.updates().size());
             for (const auto& [value, input] : fusion.updates()) updates.emplace_back(value, input);
             return updates;
           })
      .def("random_draws", &Fusion::randomDraws)
      .def("__str__", &Fusion::toString);
  module.def("set_active_fusion", &FusionGuard::setCurFusion);
}

}  // namespace nvfuser::python
