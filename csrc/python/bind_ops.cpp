#include "ops/all_ops.h"
#include "ops/library.h"
#include "ops/op_table.h"
#include "python/bindings.h"

namespace nvfuser::python {
namespace {

void bind_values(py::module_& ops) {
  ops.def("tensor", [](const std::vector<int64_t>& shape, const Contiguity& contiguity, DataType dtype, bool is_cpu,
                       const std::vector<int64_t>& order) {
    TensorView* tensor =
        TensorViewBuilder().shape(shape).contiguity(contiguity).dtype(dtype).strideOrder(order).build();
    tensor->setCpuScalar(is_cpu);
    return tensor;
  });
  ops.def("scalar", [](DataType dtype) { return IrBuilder::create<Val>(dtype); });
  ops.def("constant", [](py::handle object, DataType dtype) -> Val* {
    const std::optional<PolymorphicValue> number = to_number(object);
    return number ? IrBuilder::create<Val>(*number, dtype) : nullptr;
  });
}

}  // namespace

void bind_ops(py::module_& module) {
  py::module_ ops = module.def_submodule("ops", "The op builders, which add to the active fusion.");
  bind_values(ops);
  ops.def("table", [] {
    py::list rows;
    for (const ElementwiseOp& op : elementwise_ops()) rows.append(py::make_tuple(op.name, op.arity, op.description));
    return rows;
  });
  ops.def("elementwise", &elementwise);
  ops.def("cast", py::overload_cast<DataType, Val*>(&castOp));
  ops.def("addcmul", static_cast<Val* (*)(Val*, Val*, Val*, Val*)>(&addcmul));
  using Ternary = Val* (*)(Val*, Val*, Val*);
  ops.def("add_alpha", Ternary{&add_alpha}).def("sub_alpha", Ternary{&sub_alpha});
  ops.def("clamp", Ternary{&clamp}).def("threshold", Ternary{&threshold});
  ops.def("sum", &sum).def("prod", &prod).def("max", &max).def("min", &min).def("var", &variance);
  ops.def("var_mean", [](TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim) {
    const auto [var, mean] = variance_mean(x, axes, correction, keep_dim);
    return std::pair(var, mean);
  });
  ops.def("size", &size).def("broadcast", &broadcast).def("broadcast_in_dim", &broadcast_in_dim).def("expand", &expand);
  ops.def("permute", &permute).def("squeeze", &squeeze).def("pad", &pad).def("cat", &cat);
  ops.def("reshape", py::overload_cast<TensorView*, const std::vector<Val*>&>(&reshape));
  ops.def("slice",
          [](TensorView* x, const std::vector<std::tuple<Val*, Val*, Val*>>& given, bool manual_normalization) {
            std::vector<Slice> ranges;
            ranges.reserve(given.size());
            for (const auto& [start, stop, step] : given) ranges.push_back({start, stop, step});
            return slice(x, ranges, manual_normalization);
          });
  ops.def("stride_order", &stride_order);
  ops.def("gather", &gather).def("take_along_axis", &takeAlongAxis).def("index_select", &indexSelect);
  ops.def("scan", &scan).def("select", &select).def("scatter", &scatter);
  ops.def("full", &full).def("iota", &iota).def("matmul", &matmul).def("linear", &linear);
  ops.def("uniform", &uniform).def("normal", &normal).def("rand_like", &rand_like).def("randn_like", &randn_like);
  using Result = std::tuple<std::vector<Val*>, DataType, int64_t>;
  ops.def("library", [](const std::string& name, const std::vector<Val*>& operands, const std::vector<Result>& given) {
    std::vector<LibraryResult> results;
    results.reserve(given.size());
    for (const auto& [sizes, dtype, like] : given) results.push_back({sizes, dtype, like});
    return libraryCall(name, operands, results);
  });
}

}  // namespace nvfuser::python
