#include "passes/bind.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/require.h"
#include "passes/host_arithmetic.h"
#include "passes/transforms.h"
#include "passes/views.h"

namespace nvfuser {
namespace {

/// The inputs of an expression that are sizes or bounds. They follow its other inputs.
std::span<Val* const> size_operands(const Expr& expr) {
  const std::span<Val* const> inputs = expr.inputs();
  switch (expr.kind()) {
    case OpKind::Iota:
      return inputs;
    case OpKind::Expand:
    case OpKind::Reshape:
    case OpKind::Slice:
    case OpKind::Full:
      return inputs.subspan(1);
    case OpKind::Pad:
      return inputs.subspan(2);
    default:
      return {};
  }
}

std::vector<bool> inputs_deciding_shapes(const Fusion& fusion, const std::vector<Expr*>& exprs) {
  std::unordered_set<const Val*> deciding;
  for (const Expr* expr : exprs | std::views::reverse) {
    const std::span<Val* const> operands = deciding.contains(expr->output(0)) && expr->kind() != OpKind::Size
                                               ? std::span<Val* const>(expr->inputs())
                                               : size_operands(*expr);
    deciding.insert(operands.begin(), operands.end());
  }
  std::vector<bool> flags;
  for (const Val* input : fusion.inputs()) flags.push_back(deciding.contains(input));
  return flags;
}

class Binder {
 public:
  BoundFusion bind(const Fusion& fusion, std::span<const Argument> arguments) && {
    const std::vector<Expr*> exprs = fusion.exprs();
    const std::vector<bool> deciding = inputs_deciding_shapes(fusion, exprs);
    for (int position = 0; const Val* input : fusion.inputs()) {
      nodes_[input] = bind_input(*input, arguments[position], position, deciding[position]);
      ++position;
    }
    for (const Expr* expr : exprs) nodes_[expr->output(0)] = bind_expr(*expr);
    std::unordered_map<const Val*, int> identities;
    for (const Val* output : fusion.outputs()) {
      const auto* tensor = dynamic_cast<const TensorView*>(output);
      const bool has_order = tensor && tensor->hasAllocation() && !tensor->isFusionInput();
      const NodeId id = node(output);
      graph_.outputs.push_back({.node = id,
                                .shape = graph_[id].shape,
                                .memory_order = has_order ? std::optional(tensor->memoryOrder()) : std::nullopt,
                                .identity = identities.emplace(output, identities.size()).first->second});
    }
    return {std::move(graph_), std::move(nodes_)};
  }

 private:
  NodeId constant(const PolymorphicValue& value, DataType dtype, bool is_dynamic, Shape shape = {}) {
    return graph_.add({.kind = NodeKind::Constant,
                       .dtype = dtype,
                       .shape = std::move(shape),
                       .value = value,
                       .is_dynamic = is_dynamic});
  }

  NodeId cast(NodeId x, DataType dtype) {
    if (graph_[x].dtype == dtype) return x;
    return graph_.add({.kind = NodeKind::Cast, .dtype = dtype, .shape = graph_[x].shape, .operands = {x}});
  }

  /// Narrow floats are rounded by the kernel, so that there is one implementation of their rounding.
  NodeId scalar(const PolymorphicValue& value, DataType dtype, bool is_dynamic) {
    return cast(constant(convertValue(value, dtype), computeType(dtype), is_dynamic), dtype);
  }

  NodeId node(const Val* val) {
    if (const auto found = nodes_.find(val); found != nodes_.end()) return found->second;
    NVF_REQUIRE(val->value(), "{} is neither an input of the fusion nor computed from its inputs", val->toString());
    return nodes_[val] = scalar(*val->value(), val->dtype(), false);
  }

  NodeId bind_input(const Val& input, const Argument& given, int position, bool decides_shape) {
    if (decides_shape) return scalar(given.scalar, input.dtype(), true);
    if (!given.is_tensor) {
      return cast(graph_.add({.kind = NodeKind::Argument, .dtype = computeType(input.dtype()), .argument = position}),
                  input.dtype());
    }
    return graph_.add({.kind = input.as<TensorView>()->isCpuScalar() ? NodeKind::Argument : NodeKind::Input,
                       .dtype = given.dtype,
                       .shape = {given.sizes.begin(), given.sizes.end()},
                       .argument = position,
                       .strides = {given.strides.begin(), given.strides.end()},
                       .alignment = given.alignment()});
  }

  Shape sizes(const Expr& expr) {
    Shape values;
    for (const Val* size : size_operands(expr)) {
      const Node& known = graph_[node(size)];
      NVF_REQUIRE(known.kind == NodeKind::Constant,
                  "{}: the size {} cannot be computed: it divides by zero, or uses more than basic arithmetic",
                  expr.opName(), size->toString());
      values.push_back(std::get<int64_t>(known.value));
    }
    return values;
  }

  Shape new_shape(const Expr& expr) {
    const Shape shape = sizes(expr);
    NVF_REQUIRE(std::ranges::none_of(shape, [](int64_t size) { return size < 0; }),
                "{}: sizes must not be negative, but got {}", expr.opName(), shape);
    return shape;
  }

  std::vector<NodeId> all_operands(const Expr& expr) {
    std::vector<NodeId> operands;
    for (const Val* input : expr.inputs()) operands.push_back(node(input));
    return operands;
  }

  Shape broadcast_shape(const Expr& expr, std::span<const NodeId> operands) const {
    size_t rank = 0;
    for (const NodeId operand : operands) rank = std::max(rank, graph_[operand].shape.size());
    Shape shape(rank, 1);
    for (const NodeId operand : operands) {
      for (size_t axis = rank - graph_[operand].shape.size(); const int64_t size : graph_[operand].shape) {
        if (shape[axis] == 1) shape[axis] = size;
        ++axis;
      }
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      const Shape& own = graph_[operands[i]].shape;
      for (size_t axis = 0; axis < own.size(); ++axis) {
        const int64_t wanted = shape[rank - own.size() + axis];
        if (own[axis] == wanted) continue;
        const bool stretches = expr.input(i)->as<TensorView>()->dims()[axis]->getIterType() != IterType::Iteration;
        NVF_REQUIRE(own[axis] == 1 && stretches,
                    "{}: operand {} has sizes {}, but another has size {} on its axis {}{}", expr.opName(), i, own,
                    wanted, axis, own[axis] == 1 ? "; an input axis stretches only if it is declared with size 1" : "");
      }
    }
    return shape;
  }

  std::optional<NodeId> fold(const Expr& expr, std::span<const NodeId> operands) {
    std::vector<PolymorphicValue> values;
    bool is_dynamic = false;
    for (const NodeId operand : operands) {
      const Node& known = graph_[operand];
      if (known.kind != NodeKind::Constant || !known.shape.empty() || known.dtype == DataType::UInt64) return {};
      values.push_back(known.value);
      is_dynamic |= known.is_dynamic;
    }
    const std::optional<PolymorphicValue> result = compute_on_host(expr.opName(), values, expr.output(0)->dtype());
    return result ? std::optional(constant(*result, expr.output(0)->dtype(), is_dynamic)) : std::nullopt;
  }

  NodeId bind_pointwise(const Expr& expr) {
    std::vector<NodeId> operands = all_operands(expr);
    if (const std::optional<NodeId> folded = fold(expr, operands)) return *folded;
    const Shape shape = broadcast_shape(expr, operands);
    for (NodeId& operand : operands) {
      if (!graph_[operand].shape.empty()) operand = add_expand(graph_, expr.opName(), operand, shape);
    }
    const bool is_cast = expr.kind() == OpKind::Cast;
    return graph_.add({.kind = is_cast ? NodeKind::Cast : NodeKind::Elementwise,
                       .dtype = expr.output(0)->dtype(),
                       .shape = shape,
                       .operands = operands,
                       .op = is_cast ? nullptr : &op_named(expr.opName())});
  }

  NodeId bind_reduction(const Expr& expr) {
    const auto& result = *expr.output(0)->as<TensorView>();
    const ElementwiseOp& combiner = combiner_of(expr.opName());
    const PolymorphicValue identity = identity_of(combiner, result.dtype());
    NodeId x = node(expr.input(0));
    if (result.hasRoot()) {
      const Transforms transforms(result.getRootDomain(), graph_[x].shape, result.getLogicalDomain());
      const Shape shape = transforms.transformed_shape();
      const IndexMap map = graph_[x].elements() > 0 ? transforms.backward(coordinates_of(shape)) : IndexMap{};
      x = add_filled_view(graph_, x, constant(identity, result.dtype(), false), shape, map);
    }
    Shape shape = graph_[x].shape;
    for (const int64_t axis : expr.attributes() | std::views::reverse) shape.erase(shape.begin() + axis);
    if (graph_[x].elements() == 0) return constant(identity, result.dtype(), false, shape);
    return graph_.add({.kind = NodeKind::Reduce,
                       .dtype = result.dtype(),
                       .shape = shape,
                       .operands = {x},
                       .op = &combiner,
                       .axes = expr.attributes()});
  }

  NodeId bind_gather(const Expr& expr) {
    const std::vector<NodeId> operands = all_operands(expr);
    const Node& source = graph_[operands[0]];
    const Node& index = graph_[operands[1]];
    const int64_t axis = expr.attribute(0);
    for (int64_t other = 0; other < std::ssize(index.shape); ++other) {
      NVF_REQUIRE(other == axis || index.shape[other] <= source.shape[other],
                  "{}: an index of sizes {} is larger than the tensor of sizes {} on axis {}", expr.opName(),
                  index.shape, source.shape, other);
    }
    NVF_REQUIRE(source.shape[axis] > 0 || index.elements() == 0, "{}: axis {} is empty, so every index is out of range",
                expr.opName(), axis);
    return graph_.add(
        {.kind = NodeKind::Gather, .dtype = source.dtype, .shape = index.shape, .operands = operands, .axes = {axis}});
  }

  NodeId bind_expr(const Expr& expr) {
    const NodeId x = node(expr.input(0));
    switch (expr.kind()) {
      case OpKind::Elementwise:
      case OpKind::Cast:
        return bind_pointwise(expr);
      case OpKind::Reduce:
        return bind_reduction(expr);
      case OpKind::Size:
        return constant(graph_[x].shape[expr.attribute(0)], DataType::Int, true);
      case OpKind::Broadcast:
        return add_broadcast(graph_, x, expr.attributes());
      case OpKind::Expand:
        return add_expand(graph_, expr.opName(), x, sizes(expr));
      case OpKind::Permute:
        return add_permute(graph_, x, expr.attributes());
      case OpKind::Squeeze:
        return add_squeeze(graph_, x, expr.attributes());
      case OpKind::Reshape:
        return add_reshape(graph_, x, sizes(expr));
      case OpKind::Slice:
        return add_slice(graph_, x, sizes(expr), expr.attribute(0) != 0);
      case OpKind::Pad:
        return add_pad(graph_, x, node(expr.input(1)), sizes(expr));
      case OpKind::Cat:
        return add_cat(graph_, all_operands(expr), expr.attribute(0));
      case OpKind::Gather:
        return bind_gather(expr);
      case OpKind::Full:
        return add_expand(graph_, "full", x, new_shape(expr));
      case OpKind::Iota:
        return graph_.add({.kind = NodeKind::Position, .dtype = DataType::Int, .shape = new_shape(expr)});
      case OpKind::Split:
      case OpKind::Merge:
        break;
    }
    NVF_UNREACHABLE();
  }

  Graph graph_;
  std::unordered_map<const Val*, NodeId> nodes_;
};

}  // namespace

BoundFusion bind(const Fusion& fusion, std::span<const Argument> arguments) {
  check_arguments(fusion, arguments);
  return Binder().bind(fusion, arguments);
}

std::vector<bool> decides_shapes(const Fusion& fusion) { return inputs_deciding_shapes(fusion, fusion.exprs()); }

}  // namespace nvfuser
