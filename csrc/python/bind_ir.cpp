#include "graph/factored_view.h"
#include "graph/size_operands.h"
#include "ir/fusion_guard.h"
#include "ir/packing.h"
#include "ir/size_limits.h"
#include "ops/alias.h"
#include "python/bindings.h"
#include "support/require.h"

namespace nvfuser::python {
namespace {

using namespace py::literals;

/// A tensor's domains, as they are whenever it is asked.
struct TensorDomain {
  const TensorView* tensor;
};

void bind_data_types(py::module_& module) {
  py::enum_<DataType> data_type(module, "DataType");
  for (const DataTypeInfo& info : dataTypes()) data_type.value(info.name, info.type);
  data_type.value("Index", DataType::Int).value("Null", DataType::Null);
  module.def("torch_names", [] {
    py::dict names;
    for (const DataTypeInfo& info : dataTypes()) names[py::cast(info.type)] = info.torch_name;
    return names;
  });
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

/// The outer or the inner axis that a split makes, or that a merge takes.
template <size_t Position>
Val* side_of(const Expr& expr) {
  NVF_REQUIRE(expr.kind() == OpKind::Split || expr.kind() == OpKind::Merge,
              "only a split or a merge has an outer and an inner axis, but this is {}", expr.toString());
  return expr.kind() == OpKind::Split ? expr.output(Position) : expr.input(Position);
}

template <OpKind Kind>
void bind_expr_class(py::module_& module, const char* name, const char* doc) {
  const py::object base = module.attr("Expr");
  NodeClass<ExprClass<Kind>>(module, name, base, py::is_final()).doc() = doc;
}

void bind_expr_classes(py::module_& module) {
  bind_expr_class<OpKind::Split>(module, "Split", "Makes the axes `outer()` and `inner()` of `input(0)`.");
  bind_expr_class<OpKind::Merge>(module, "Merge", "Makes the axis `output(0)` of `outer()` and `inner()`.");
  bind_expr_class<OpKind::Broadcast>(module, "BroadcastOp", "Adds axes of size 1 to a tensor.");
  bind_expr_class<OpKind::Reshape>(module, "ReshapeOp", "Splits and merges the axes of a tensor.");
  bind_expr_class<OpKind::Squeeze>(module, "SqueezeOp", "Drops axes of size 1 from a tensor.");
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
      .def("outer", &side_of<0>)
      .def("inner", &side_of<1>)
      .def("attributes", &Expr::attributes)
      .def("_size_operand_count", [](const Expr& self) { return size_operands(self).size(); });
  val.def("dtype", &Val::dtype)
      .def("value", &Val::value)
      .def("is_tensor", &Val::isA<TensorView>)
      .def("is_symbolic", [](const Val& self) { return !self.value(); })
      .def("definition", &Val::definition)
      .def("uses", &Val::uses);
  NodeClass<IterDomain, Val>(module, "IterDomain")
      .def("extent", &IterDomain::extent)
      .def("is_reduction", &IterDomain::isReduction)
      .def("is_broadcast", &IterDomain::isBroadcast);
  NodeClass<TensorView, Val>(module, "TensorView")
      .def_property_readonly("ndim", &TensorView::rank)
      .def("size", &size_of, "dim"_a)
      .def("shape", &shape_of)
      .def("dims", &TensorView::dims)
      .def("contiguity", &TensorView::getContiguity)
      .def("is_cpu_scalar", &TensorView::isCpuScalar)
      .def("has_allocation", &TensorView::hasAllocation)
      .def("memory_order", &TensorView::memoryOrder)
      .def("_packed_axis", &packedAxis)
      .def("_is_factored", &is_factored)
      .def("has_root", &TensorView::hasRoot)
      .def("get_root_domain", &TensorView::getRootDomain)
      .def("get_logical_domain", &TensorView::getLogicalDomain)
      .def("domain", [](const TensorView& self) { return TensorDomain{&self}; }, py::keep_alive<0, 1>());
}

void bind_domain(py::module_& module) {
  py::class_<TensorDomain>(module, "TensorDomain")
      .def("get_root_domain", [](TensorDomain self) { return self.tensor->getRootDomain(); })
      .def("get_logical_domain", [](TensorDomain self) { return self.tensor->getLogicalDomain(); })
      .def("get_allocation_domain", [](TensorDomain self) { return self.tensor->getMaybeAllocationDomain(); })
      .def("get_loop_domain", [](TensorDomain self) { return self.tensor->getLoopDomain(); })
      .def("__repr__", [](TensorDomain self) {
        std::vector<std::string> loops;
        for (const IterDomain* id : self.tensor->getLoopDomain()) loops.push_back(id->toString());
        return fmt::format("[{}]", fmt::join(loops, ", "));
      });
}

}  // namespace

void bind_ir(py::module_& module) {
  bind_data_types(module);
  bind_domain(module);
  bind_nodes(module);
  bind_expr_classes(module);
  py::class_<Fusion>(module, "Fusion")
      .def(py::init<>())
      .def(py::init<const Fusion&>())
      .def("inputs", &Fusion::inputs)
      .def("outputs", &Fusion::outputs)
      .def("vals", &Fusion::vals)
      .def("exprs", &Fusion::exprs)
      .def("all_tvs", &Fusion::allTvs)
      .def(
          "bank_conflict_info", [](const Fusion& self) { return self.bankConflictInfo(); },
          "For each tensor in shared memory that has bank conflicts, the ways of its reads and of its writes.")
      .def("print_transforms", &Fusion::transformsToString, "The transforms of each tensor's axes, as text.")
      .def("add_input", &Fusion::addInput, "input"_a)
      .def("add_output", &Fusion::addOutput, "output"_a)
      .def("add_update", &Fusion::addUpdate, "value"_a, "input"_a)
      .def("_remove_output", &Fusion::removeOutput)
      .def("updates", &updates_of)
      .def("random_draws", &Fusion::randomDraws)
      .def("print_math", &Fusion::mathToString, "from_outputs_only"_a = true,
           "The IR as text; without the flag, the expressions that no result needs follow.")
      .def("__str__", &Fusion::toString);
  module.attr("MOST_ARGUMENTS") = kMostArguments;
  module.def("set_active_fusion",
             [](std::optional<Fusion*> fusion) { FusionGuard::setCurFusion(fusion.value_or(nullptr)); });
}

}  // namespace nvfuser::python
