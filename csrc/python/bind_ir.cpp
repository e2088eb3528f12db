#include <array>

#include "ir/fusion_guard.h"
#include "ir/require.h"
#include "ops/alias.h"
#include "python/bindings.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

template <class Node, class... Bases>
using NodeClass = py::class_<Node, Bases..., std::unique_ptr<Node, py::nodelete>>;

/// In the order of ParallelType, which ends at grid_z. The rest exist for programs to name.
constexpr std::array kParallelTypes = {"serial", "unroll", "vectorize", "block_x",  "block_y", "block_z",
                                       "grid_x", "grid_y", "grid_z",    "unswitch", "mma",     "tma",
                                       "mesh_x", "mesh_y", "mesh_z",    "stream"};

void bind_enums(py::module_& module) {
  py::enum_<DataType> data_type(module, "DataType");
  for (const DataTypeInfo& info : dataTypes()) data_type.value(info.name, info.type);
  data_type.value("Float4_e2m1fn", DataType::Float4_e2m1fn).value("Float4_e2m1fn_x2", DataType::Float4_e2m1fn_x2);
  data_type.value("Index", DataType::Int).value("Null", DataType::Null);
  module.def("torch_names", [] {
    py::dict names;
    for (const DataTypeInfo& info : dataTypes()) names[py::cast(info.type)] = info.torch_name;
    return names;
  });

  py::enum_<ParallelType> parallel_type(module, "ParallelType");
  for (uint8_t i = 0; const char* name : kParallelTypes) parallel_type.value(name, static_cast<ParallelType>(i++));
}

void parallelize(IterDomain& axis, ParallelType type) {
  NVF_REQUIRE(type <= ParallelType::BIDz, "parallelize: ParallelType.{} is not available yet",
              kParallelTypes.at(static_cast<size_t>(type)));
  axis.parallelize(type);
}

Val* size_of(TensorView* tensor, int64_t axis) {
  const FusionGuard guard(tensor->fusion());
  return size(tensor, axis);
}

std::vector<Val*> shape_of(TensorView* tensor) {
  const FusionGuard guard(tensor->fusion());
  return shape(tensor);
}

std::vector<std::pair<Val*, TensorView*>> updates_of(const Fusion& fusion) {
  std::vector<std::pair<Val*, TensorView*>> pairs;
  pairs.reserve(fusion.updates().size());
  for (const auto& [value, input] : fusion.updates()) pairs.emplace_back(value, input);
  return pairs;
}

void bind_nodes(py::module_& module) {
  NodeClass<Statement>(module, "Statement").def("name", &Statement::name).def("__repr__", &Statement::toString);
  NodeClass<Val, Statement> val(module, "Val");
  NodeClass<Expr, Statement>(module, "Expr")
      .def("op_name", &Expr::opName)
      .def("inputs", &Expr::inputs)
      .def("outputs", &Expr::outputs)
      .def("input", &Expr::input, "index"_a)
      .def("output", &Expr::output, "index"_a)
      .def("attributes", &Expr::attributes);
  val.def("dtype", &Val::dtype)
      .def("value", &Val::value)
      .def("is_tensor", &Val::isA<TensorView>)
      .def("is_symbolic", [](const Val& self) { return !self.value(); })
      .def("definition", &Val::definition)
      .def("uses", &Val::uses);
  NodeClass<IterDomain, Val>(module, "IterDomain")
      .def("extent", &IterDomain::extent)
      .def("is_reduction", &IterDomain::isReduction)
      .def("parallelize", &parallelize, "parallel_type"_a);
  NodeClass<TensorView, Val>(module, "TensorView")
      .def_property_readonly("ndim", &TensorView::rank)
      .def("size", &size_of, "dim"_a)
      .def("shape", &shape_of)
      .def("dims", &TensorView::dims)
      .def("contiguity", &TensorView::getContiguity)
      .def("is_cpu_scalar", &TensorView::isCpuScalar)
      .def("has_allocation", &TensorView::hasAllocation)
      .def("memory_order", &TensorView::memoryOrder)
      .def("has_root", &TensorView::hasRoot)
      .def("get_root_domain", &TensorView::getRootDomain)
      .def("get_logical_domain", &TensorView::getLogicalDomain)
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
      .def(py::init<const Fusion&>())
      .def("inputs", &Fusion::inputs)
      .def("outputs", &Fusion::outputs)
      .def("vals", &Fusion::vals)
      .def("exprs", &Fusion::exprs)
      .def("add_input", &Fusion::addInput, "input"_a)
      .def("add_output", &Fusion::addOutput, "output"_a)
      .def("add_update", &Fusion::addUpdate, "value"_a, "input"_a)
      .def("updates", &updates_of)
      .def("random_draws", &Fusion::randomDraws)
      .def("print_math", &Fusion::mathToString, "from_outputs_only"_a = true,
           "The IR as text; without the flag, the expressions that no result needs follow.")
      .def("__str__", &Fusion::toString);
  module.def("set_active_fusion", &FusionGuard::setCurFusion);
}

}  // namespace nvfuser::python
