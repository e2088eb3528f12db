#include "ops/all_ops.h"
#include "ops/building.h"
#include "ops/library.h"
#include "ops/updates.h"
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

/// These take None for some operands.
void bind_with_optional_operands(py::module_& ops) {
  using Optional = std::optional<Val*>;
  using Sizes = std::vector<Val*>;
  ops.def("clamp",
          [](Val* x, Optional low, Optional high) { return clamp(x, low.value_or(nullptr), high.value_or(nullptr)); });
  ops.def("pad",
          [](TensorView* x, const Sizes& widths, Optional fill) { return pad(x, widths, fill.value_or(nullptr)); });
  ops.def("iota", [](Val* length, Optional start, Optional step, DataType dtype) {
    return iota(length, start.value_or(nullptr), step.value_or(nullptr), dtype);
  });
  ops.def("linear", [](TensorView* x, TensorView* weight, std::optional<TensorView*> bias) {
    return linear(x, weight, bias.value_or(nullptr));
  });
  for (const auto& [name, draw] : {std::pair("uniform", &uniform), {"normal", &normal}}) {
    ops.def(name, [draw = draw](const Sizes& sizes, Val* a, Val* b, DataType dtype, Optional seed, Optional offset) {
      return draw(sizes, a, b, dtype, seed.value_or(nullptr), offset.value_or(nullptr));
    });
  }
  for (const auto& [name, draw] : {std::pair("rand_like", &rand_like), {"randn_like", &randn_like}}) {
    ops.def(name, [draw = draw](TensorView* x, Optional seed, Optional offset) {
      return draw(x, seed.value_or(nullptr), offset.value_or(nullptr));
    });
  }
}

void bind_normalizations(py::module_& ops) {
  using Tensor = std::optional<TensorView*>;
  using Scalar = std::optional<Val*>;
  using Sizes = std::vector<Val*>;
  ops.def("mean", &mean).def("softmax", &softmax).def("log_softmax", &log_softmax);
  ops.def("welford", [](TensorView* x, const std::vector<int64_t>& axes) {
    const auto [avg, var_sum, n] = Welford(x, axes);
    return std::tuple(avg, var_sum, n);
  });
  ops.def("layer_norm", [](TensorView* x, const Sizes& sizes, Tensor weight, Tensor bias, Scalar eps) {
    return layer_norm(x, sizes, weight.value_or(nullptr), bias.value_or(nullptr), eps.value_or(nullptr)).output;
  });
  ops.def("rms_norm", [](TensorView* x, const Sizes& sizes, Tensor weight, Scalar eps) {
    return rms_norm(x, sizes, weight.value_or(nullptr), eps.value_or(nullptr)).output;
  });
  ops.def("batch_norm", [](TensorView* x, Tensor weight, Tensor bias, Tensor running_mean, Tensor running_var,
                           bool training, Val* momentum, Val* eps, bool channels_last) {
    const ForwardNormResult result =
        batch_norm(x, weight.value_or(nullptr), bias.value_or(nullptr), running_mean.value_or(nullptr),
                   running_var.value_or(nullptr), training, momentum, eps, channels_last);
    return std::tuple(result.output, result.mean, result.invstd);
  });
}

void bind_quantization(py::module_& ops) {
  using Tensor = std::optional<TensorView*>;
  ops.def("block_quantize", [](TensorView* x, Tensor global_scale, int64_t block_size, bool swizzles, DataType dtype) {
    const auto [values, scales] = blockQuantize(x, global_scale.value_or(nullptr), block_size, swizzles, dtype);
    return std::pair(values, scales);
  });
  ops.def("grouped_block_quantize", [](TensorView* x, TensorView* input_offsets, TensorView* output_offsets,
                                       Tensor global_scale, int64_t block_size, DataType dtype) {
    const auto [values, scales] =
        groupedBlockQuantize(x, input_offsets, output_offsets, global_scale.value_or(nullptr), block_size, dtype);
    return std::pair(values, scales);
  });
  ops.def("tile_scales_by_group", &preprocessGroupedMatmulInputSf);
}

}  // namespace

void bind_ops(py::module_& module) {
  py::module_ ops = module.def_submodule("ops", "The op builders, which add to the active fusion.");
  bind_op_tables(ops);
  bind_values(ops);
  bind_with_optional_operands(ops);
  bind_normalizations(ops);
  bind_quantization(ops);
  ops.def("elementwise", &elementwise);
  ops.def("cast", py::overload_cast<DataType, Val*>(&castOp));
  ops.def("addcmul", static_cast<Val* (*)(Val*, Val*, Val*, Val*)>(&addcmul));
  using Ternary = Val* (*)(Val*, Val*, Val*);
  ops.def("add_alpha", Ternary{&add_alpha}).def("sub_alpha", Ternary{&sub_alpha});
  ops.def("threshold", Ternary{&threshold});
  ops.def("reduction", &reduction).def("var", &variance);
  ops.def("centre_of", &centre_of).def("as_sizes", &as_sizes);
  ops.def("var_mean", [](TensorView* x, const std::vector<int64_t>& axes, int64_t correction, bool keep_dim) {
    const auto [var, mean] = variance_mean(x, axes, correction, keep_dim);
    return std::pair(var, mean);
  });
  ops.def("size", &size).def("broadcast", &broadcast).def("broadcast_in_dim", &broadcast_in_dim).def("expand", &expand);
  ops.def("permute", &permute).def("squeeze", &squeeze).def("cat", &cat);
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
  ops.def("scan", &scan).def("select", &select).def("scatter", &scatter).def("scatter_add", &scatterAdd);
  ops.def("latest_value", &latest_value).def("update_input", &update_input);
  ops.def("full", &full).def("matmul", &matmul);
  using Result = std::tuple<std::vector<Val*>, DataType, int64_t>;
  ops.def("library", [](const std::string& name, const std::vector<Val*>& operands, const std::vector<Result>& given) {
    std::vector<LibraryResult> results;
    results.reserve(given.size());
    for (const auto& [sizes, dtype, like] : given) results.push_back({sizes, dtype, like});
    return libraryCall(name, operands, results);
  });
}

}  // namespace nvfuser::python
