#include "ops/op_table.h"

#include <deque>
#include <limits>
#include <unordered_map>

#include "support/require.h"

namespace nvfuser {
namespace {

constexpr ElementwiseOp kUserOps[] = {
#define NVF_OP(name, arity, result, ...) {#name, arity, Result::result, __VA_ARGS__},
#include "ops/elementwise.def"
#undef NVF_OP
};

constexpr ElementwiseOp kPassOps[] = {
    // The division that ends a variance's mean, and the Reduce that `average_in_float` puts in its place.
    {"sum_over_count", 2, Result::Promoted, "f", "{0} / {1}", "", "", "a / b"},
    {"mean", 2, Result::Promoted, "f"},
    // A floating scalar that serves as a size, and so must be whole.
    {"whole_size", 1, Result::Promoted, "f", "{0}", "", "", "whole_size(a)"},
    {"fma", 3, Result::Promoted, "f", "fma({0}, {1}, {2})"},
    {"fma_minus", 3, Result::Promoted, "f", "fma({0}, {1}, -{2})"},
    {"minus_fma", 3, Result::Promoted, "f", "fma(-{0}, {1}, {2})"},
    {"random_uniform_float", 4, Result::Promoted, "i", "uniform_float(philox({0}, {1}, {2}), {3})"},
    {"random_uniform_double", 4, Result::Promoted, "i", "uniform_double(philox({0}, {1}, {2}), {3})"},
    {"random_normal_float", 4, Result::Promoted, "i", "normal_float(philox({0}, {1}, {2}), {3})"},
    {"random_normal_double", 4, Result::Promoted, "i", "normal_double(philox({0}, {1}, {2}), {3})"},
    {"hardware_div", 2, Result::Promoted, "f", "hardware_div({0}, {1})"},
    {"hardware_truediv", 2, Result::Promoted, "f", "hardware_div({0}, {1})"},
    {"hardware_exp", 1, Result::Promoted, "f", "hardware_exp({0})"},
    {"hardware_reciprocal", 1, Result::Promoted, "f", "hardware_div(1.0f, {0})"},
    {"hardware_sigmoid", 1, Result::Promoted, "f", "hardware_sigmoid({0})"},
    {"hardware_silu", 1, Result::Promoted, "f", "{0} * hardware_sigmoid({0})"},
    {"hardware_tanh", 1, Result::Promoted, "f", "hardware_tanh({0})"},
};

/// Changes the innermost function of the first operand, if there is one.
std::string with_call_out_of_line(std::string cuda) {
  const size_t end = cuda.rfind('(', cuda.rfind("{0}"));
  if (end == std::string::npos) return cuda;
  const size_t start = cuda.find_last_of(" (", end - 1) + 1;
  return cuda.insert(end, ">").insert(start, "out_of_line<decltype(copy_of({0})), ");
}

PolymorphicValue extreme_of(DataType dtype, bool largest) {
  if (kindOf(dtype) == TypeKind::Boolean) return largest;
  if (kindOf(dtype) == TypeKind::Floating) return (largest ? 1 : -1) * std::numeric_limits<double>::infinity();
  if (dtype == DataType::Byte || dtype == DataType::UInt64) return convertValue(int64_t{largest ? -1 : 0}, dtype);
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (64 - 8 * dataTypeSize(dtype));
  return largest ? highest : -highest - 1;
}

}  // namespace

bool ElementwiseOp::accepts(TypeKind kind) const {
  return accepted_kinds.find("bifc"[static_cast<size_t>(kind)]) != std::string_view::npos;
}

std::string ElementwiseOp::cuda_for(TypeKind kind) const {
  if (name.starts_with(kOutlined)) return with_call_out_of_line(op_named(name.substr(kOutlined.size())).cuda_for(kind));
  if (kind == TypeKind::Complex && result != Result::Moved && result != Result::Selected) {
    return fmt::format("complex_{}({})", name, std::string_view("{0}, {1}, {2}").substr(0, 5 * arity - 2));
  }
  return std::string(kind <= TypeKind::Integer && !integer_cuda.empty() ? integer_cuda : cuda);
}

std::span<const ElementwiseOp> elementwise_ops() { return kUserOps; }

const ElementwiseOp* find_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const ElementwiseOp*> ops;
    for (const ElementwiseOp& op : kUserOps) ops[op.name] = &op;
    for (const ElementwiseOp& op : kPassOps) ops[op.name] = &op;
    static std::deque<std::pair<std::string, ElementwiseOp>> twins;
    for (const ElementwiseOp& op : kUserOps) {
      auto& [twin_name, twin] = twins.emplace_back(std::string(kOutlined).append(op.name), op);
      twin.name = twin_name;
      ops[twin.name] = &twin;
    }
    return ops;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

const ElementwiseOp& op_named(std::string_view name) {
  const ElementwiseOp* op = find_op(name);
  NVF_REQUIRE(op, "there is no elementwise op named '{}'", name);
  return *op;
}

const ElementwiseOp& combiner_of(std::string_view reduction) {
  if (reduction.starts_with("cum")) reduction.remove_prefix(3);
  if (reduction == "sum") return op_named("add");
  if (reduction == "prod") return op_named("mul");
  NVF_ENSURE(reduction == "max" || reduction == "min");
  return op_named(reduction == "max" ? "maximum" : "minimum");
}

PolymorphicValue identity_of(const ElementwiseOp& combiner, DataType dtype) {
  if (combiner.name == "add") return convertValue(int64_t{0}, dtype);
  if (combiner.name == "mul") return convertValue(int64_t{1}, dtype);
  return extreme_of(dtype, combiner.name == "minimum");
}

}  // namespace nvfuser
