#include "graph/bind.h"

#include <algorithm>
#include <numeric>

#include "graph/composites.h"
#include "graph/factored_view.h"
#include "graph/float4.h"
#include "graph/host_arithmetic.h"
#include "graph/size_operands.h"
#include "graph/tiled_scales.h"
#include "graph/views.h"
#include "ir/packing.h"
#include "ops/elementwise.h"
#include "support/arena.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Later ops have been built on the sizes that a result declares, which a new definition may not give it.
void require_static_sizes(const Expr& expr, const Shape& shape) {
  if (!expr.output(0)->isA<TensorView>()) return;
  for (size_t axis = 0; const IterDomain* id : expr.output(0)->as<TensorView>()->getLogicalDomain()) {
    if (id->isReduction()) continue;
    const int64_t size = shape.at(axis++);
    NVF_REQUIRE(id->extent()->constantInt().value_or(size) == size, "{}: it gives sizes {} to {}", expr.opName(), shape,
                expr.toString());
  }
}

/// An output that is a written input, or else a value that is written unchanged, is returned as that input.
auto update_returned_as(const Fusion& fusion, const Val* output) {
  const auto& updates = fusion.updates();
  if (const auto own = std::ranges::find(updates, output, &Fusion::Update::input); own != updates.end()) return own;
  return std::ranges::find_if(updates, [&](const Fusion::Update& update) {
    return update.value == output && update.input->dtype() == output->dtype();
  });
}

class Binder {
 public:
  explicit Binder(const BindingOrder& order) : exprs_(order.exprs), deciding_(order.deciding) {}

  BoundFusion bind(const Fusion& fusion, std::span<const Argument> arguments, bool node_for_each_tensor) && {
    graph_.nodes.reserve(3 * exprs_.size());
    nodes_.reserve(2 * exprs_.size());
    for (int position = 0; const Val* input : fusion.inputs()) {
      nodes_[input] = bind_input(*input, arguments[position], position);
      ++position;
    }
    const size_t declared = fusion.inputs().size();
    const size_t count = declared + (fusion.randomDraws() > 0 ? 2 : 0);
    for (size_t i = declared; i < count; ++i) {
      const bool is_in_memory = i < arguments.size() && arguments[i].is_tensor;
      Node word = argument_node(DataType::Int, static_cast<int>(i));
      if (is_in_memory) word = {.kind = NodeKind::Input, .dtype = word.dtype, .argument = word.argument};
      word.alignment = sizeof(int64_t);
      generator_.push_back(graph_.add(std::move(word)));
    }
    for (const Expr* expr : exprs_) {
      require_table_types(*expr);
      const NodeId id = name(expr->output(0), bind_expr(*expr));
      require_static_sizes(*expr, graph_[id].shape);
      if (!node_for_each_tensor || !expr->output(0)->isA<TensorView>()) continue;
      graph_.nodes[nodes_[expr->output(0)] = graph_.add_copy(id)].tensor_name = expr->output(0)->name();
    }
    bind_outputs(fusion, arguments.first(declared));
    BoundFusion bound{std::move(graph_), {}, count};
    if (!node_for_each_tensor) return bound;
    for (const auto& [val, id] : nodes_) {
      if (val->isA<TensorView>()) bound.tensors[val->as<TensorView>()] = id;
      const bool is_size = val->definition() && val->definition()->kind() == OpKind::Size;
      if (bound.graph[id].kind == NodeKind::Constant && (is_size || deciding_.contains(val)))
        bound.numbers[val] = bound.graph[id].as<attributes::Constant>().value;
    }
    return bound;
  }

 private:
  NodeId name(const Val* val, NodeId id) {
    if (val->isA<TensorView>() && graph_[id].tensor_name < 0) graph_.nodes[id].tensor_name = val->name();
    return nodes_[val] = id;
  }

  void bind_outputs(const Fusion& fusion, std::span<const Argument> arguments) {
    const std::vector<Destination> destinations = check_destinations(fusion, arguments);
    std::unordered_map<const Val*, int> identities;
    for (const Val* value : fusion.outputs()) {
      if (fusion.getOutputAlias(value).hide_output) continue;
      const NodeId id = node(value);
      Output output{.shape = graph_[id].shape, .identity = identities.emplace(value, identities.size()).first->second};
      const auto update = update_returned_as(fusion, value);
      if (update != fusion.updates().end()) {
        output.view = {.is_whole = true};
        output.argument = destinations[update - fusion.updates().begin()].argument;
      } else {
        const auto* tensor = dynamic_cast<const TensorView*>(value);
        if (tensor && tensor->hasAllocation() && !tensor->isFusionInput()) output.memory_order = tensor->memoryOrder();
        output.node = id;
        if (isPacked(*value)) pack(output, packedAxis(*tensor));
        NVF_REQUIRE(tensor || value->dtype() != DataType::Float4_e2m1fn,
                    "output {}: a lone Float4 has no byte to share", graph_.outputs.size());
      }
      graph_.outputs.push_back(std::move(output));
    }
    for (int i = 0; const auto& [value, input] : fusion.updates()) {
      NodeId id = cast(node(value), input->dtype());
      NVF_REQUIRE(graph_[id].shape == graph_[node(input)].shape,
                  "add_output: a value of sizes {} cannot be written to input {} of sizes {}", graph_[id].shape,
                  destinations[i].argument, graph_[node(input)].shape);
      if (isPacked(*input)) id = add_packed(graph_, "add_output", id, packedAxis(*input));
      graph_.outputs.push_back(
          {.node = id, .shape = graph_[id].shape, .destination = destinations[i], .identity = -1 - i});
      ++i;
    }
  }

  /// Makes pairs of an output's elements along an axis, which is then its innermost.
  void pack(Output& output, int64_t axis) {
    const NodeId pairs = add_packed(graph_, fmt::format("output {}", graph_.outputs.size()), *output.node, axis);
    output.node = pairs;
    output.shape = graph_[pairs].shape;
    if (output.memory_order || graph_[pairs].kind == NodeKind::View) return;
    std::vector<int64_t>& order = output.memory_order.emplace(output.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  }

  NodeId constant(const PolymorphicValue& value, DataType dtype, bool is_dynamic) {
    return graph_.add(constant_node(dtype, {}, value, is_dynamic));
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

  NodeId bind_input(const Val& input, const Argument& given, int position) {
    if (!given.is_tensor) check_range(position, given.scalar, input.dtype());
    if (deciding_.contains(&input)) return scalar(given.scalar, input.dtype(), true);
    if (!given.is_tensor) return cast(graph_.add(argument_node(computeType(input.dtype()), position)), input.dtype());
    if (input.as<TensorView>()->isCpuScalar()) return graph_.add(argument_node(given.dtype, position, true));
    const NodeId id = graph_.add({.kind = NodeKind::Input,
                                  .dtype = given.dtype,
                                  .shape = {given.sizes.begin(), given.sizes.end()},
                                  .argument = position,
                                  .strides = {given.strides.begin(), given.strides.end()},
                                  .alignment = given.alignment()});
    return isPacked(input) ? add_unpacked(graph_, id, packedAxis(*input.as<TensorView>())) : id;
  }

  Shape sizes(const Expr& expr) {
    Shape values;
    for (const Val* size : size_operands(expr)) {
      const Node& known = graph_[node(size)];
      NVF_REQUIRE(
          known.kind == NodeKind::Constant,
          "{}: the size {} cannot be computed: it divides by zero, or uses an op or a type that only kernels have",
          expr.opName(), size->toString());
      values.push_back(std::get<int64_t>(known.as<attributes::Constant>().value));
    }
    return values;
  }

  Shape new_shape(const Expr& expr) {
    const Shape shape = sizes(expr);
    NVF_REQUIRE(std::ranges::none_of(shape, [](int64_t size) { return size < 0; }),
                "{}: sizes must not be negative, but got {}", expr.opName(), shape);
    // A library call lists the sizes of all its results together.
    if (expr.kind() != OpKind::Library) require_countable(expr.opName(), shape);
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
      values.push_back(known.as<attributes::Constant>().value);
      is_dynamic |= known.as<attributes::Constant>().is_dynamic;
    }
    if (expr.opName() == "whole_size") {
      NVF_REQUIRE(as_whole(std::get<double>(values[0])), "a size must be a whole number, but got {}",
                  toString(values[0]));
      return operands[0];
    }
    const std::optional<PolymorphicValue> result = compute_on_host(expr, values, deciding_.contains(expr.output(0)));
    return result ? std::optional(constant(*result, expr.output(0)->dtype(), is_dynamic)) : std::nullopt;
  }

  NodeId bind_pointwise(const Expr& expr) {
    std::vector<NodeId> operands = all_operands(expr);
    if (const std::optional<NodeId> folded = fold(expr, operands)) return *folded;
    Shape shape = broadcast_shape(expr, operands);
    for (NodeId& operand : operands) {
      if (!graph_[operand].shape.empty()) operand = add_expand(graph_, expr.opName(), operand, shape);
    }
    const DataType dtype = expr.output(0)->dtype();
    if (expr.kind() == OpKind::Cast) return graph_.add({NodeKind::Cast, dtype, std::move(shape), std::move(operands)});
    return graph_.add(elementwise_node(op_named(expr.opName()), dtype, std::move(shape), std::move(operands)));
  }

  NodeId bind_reduction(const Expr& expr) {
    const auto& result = *expr.output(0)->as<TensorView>();
    const ReductionOp& op = reduction_named(expr.opName());
    NodeId x = node(expr.input(0));
    if (is_factored(result))
      x = add_factored_view(graph_, x, constant(op.identity_in(result.dtype()), result.dtype(), false), result);
    return add_reduce(graph_, op, x, expr.attributes());
  }

  NodeId bind_random(const Expr& expr) {
    NodeId seed = node(expr.input(0));
    NodeId offset = node(expr.input(1));
    if (const int64_t draw = expr.attribute(0); draw >= 0) {
      seed = generator_[0];
      const NodeId number = constant(draw, DataType::Int, true);
      offset = graph_.add(elementwise_node(op_named("add"), DataType::Int, {}, {generator_[1], number}));
    }
    return add_random(graph_, expr.opName(), expr.output(0)->dtype(), new_shape(expr), seed, offset);
  }

  NodeId bind_library_call(const Expr& expr) {
    auto op = std::make_shared<LibraryOp>(LibraryOp{expr.opName()});
    std::vector<NodeId> operands;
    for (const Val* input : std::span(expr.inputs()).first(expr.attribute(0))) {
      op->is_scalar.push_back(!input->isA<TensorView>());
      const NodeId id = node(input);
      operands.push_back(isPacked(*input) ? add_packed(graph_, op->name, id, packedAxis(*input->as<TensorView>()))
                                          : id);
    }
    const NodeId call = graph_.add({.kind = NodeKind::Library,
                                    .dtype = DataType::Bool,
                                    .operands = operands,
                                    .attributes = attributes::Library{op}});
    const Shape sizes = new_shape(expr);
    auto next_size = sizes.begin();
    for (int64_t i = 0; const Val* result : expr.outputs()) {
      const Shape shape(next_size, next_size + result->as<TensorView>()->rank());
      next_size += std::ssize(shape);
      op->results.push_back({result->dtype(), shape, row_major_strides(shape)});
      name(result, graph_.add({.kind = NodeKind::Result,
                               .dtype = result->dtype(),
                               .shape = shape,
                               .operands = {call},
                               .attributes = attributes::Result{i, expr.attribute(1 + i)}}));
      ++i;
    }
    return node(expr.output(0));
  }

  NodeId bind_expr(const Expr& expr) {
    const NodeId x = node(expr.input(0));
    switch (expr.kind()) {
      case OpKind::Elementwise:
      case OpKind::Cast:
        return bind_pointwise(expr);
      case OpKind::Reduce:
        return bind_reduction(expr);
      case OpKind::Scan:
        return add_scan(graph_, scan_named(expr.opName()), x, expr.attribute(0));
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
        return add_gather(graph_, expr.opName(), x, expr.attribute(0), node(expr.input(1)));
      case OpKind::Full:
        return add_expand(graph_, "full", x, new_shape(expr));
      case OpKind::Iota:
        return graph_.add({.kind = NodeKind::Position, .dtype = DataType::Int, .shape = new_shape(expr)});
      case OpKind::Select:
        return add_select(graph_, x, expr.attribute(0), sizes(expr)[0]);
      case OpKind::Scatter:
        return add_scatter(graph_, x, expr.attribute(0), node(expr.input(1)), node(expr.input(2)),
                           expr.opName() == "scatter" ? nullptr : &reduction_named("sum"),
                           expr.opName() == "reproducible_scatter_add");
      case OpKind::TileScales:
        return expr.inputs().size() == 1 ? add_tiled_scales(graph_, x)
                                         : add_tiled_scales(graph_, x, node(expr.input(1)), node(expr.input(2)));
      case OpKind::Random:
        return bind_random(expr);
      case OpKind::Library:
        return bind_library_call(expr);
      case OpKind::Split:
      case OpKind::Merge:
      case OpKind::Swizzle:
        break;
    }
    NVF_UNREACHABLE();
  }

  const std::vector<Expr*>& exprs_;
  const std::unordered_set<const Val*>& deciding_;
  Graph graph_;
  Arena arena_;
  std::pmr::unordered_map<const Val*, NodeId> nodes_{&arena_};
  /// The seed and the offset.
  std::vector<NodeId> generator_;
};

}  // namespace

BindingOrder::BindingOrder(const Fusion& fusion, std::span<Val* const> also_deciding)
    : exprs(fusion.exprs()), deciding(values_deciding_shapes(exprs, also_deciding)) {}

BoundFusion bind_arguments(const Fusion& fusion, std::span<const Argument> arguments, bool node_for_each_tensor,
                           std::span<Val* const> also_deciding) {
  return bind_arguments(fusion, arguments, BindingOrder(fusion, also_deciding), node_for_each_tensor);
}

BoundFusion bind_arguments(const Fusion& fusion, std::span<const Argument> arguments, const BindingOrder& order,
                           bool node_for_each_tensor) {
  const bool has_generator = fusion.randomDraws() > 0 && arguments.size() == fusion.inputs().size() + 2;
  check_arguments(fusion, has_generator ? arguments.first(fusion.inputs().size()) : arguments);
  return Binder(order).bind(fusion, arguments, node_for_each_tensor);
}

}  // namespace nvfuser
