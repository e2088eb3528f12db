#include "graph/generated_products.h"

#include <algorithm>
#include <ranges>

#include "graph/dataflow.h"
#include "graph/views.h"

namespace nvfuser {
namespace {

/// Whether `from` stretches to `to`, as a bias must.
bool stretches_to(const Shape& from, const Shape& to) {
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(),
                                                [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; });
}

/// Says why a warp could not stream the largest tensor that a weight is made from, one row for each feature.
std::string_view fault_in_layout(const Graph& graph, NodeId weight, size_t depth_axis) {
  std::vector<bool> is_stored;
  for (const Node& node : graph.nodes) is_stored.push_back(node.is_always_anchor());
  const Shape& shape = graph[weight].shape;
  const Dataflow flow = evaluate_reads(graph, {{Anchor{weight, coordinates_of(shape)}}}, is_stored);
  const auto loaded_bytes = [&](const Flow& value) {
    return value.kind == FlowKind::Load ? graph[value.node].bytes() : 0;
  };
  const Flow& largest = *std::ranges::max_element(flow.values, {}, loaded_bytes);
  if (largest.kind != FlowKind::Load) return {};
  if (!largest.gathered.empty()) return "its weight is gathered by an index";
  const auto at = [&](int64_t depth) {
    return largest.index.evaluate(
        [&](const Atom& atom) { return atom.symbol == Symbol::coordinate(depth_axis) ? depth : 0; });
  };
  const int64_t steps = std::min<int64_t>(shape[depth_axis] - 1, 7);
  return std::abs(at(steps) - at(0)) <= steps ? "" : "its weight is not stored with the summed axis innermost";
}

bool is_computed(const Graph& graph, NodeId id) {
  while (is_plain_view(graph[id])) id = graph[id].operands[0];
  return graph[id].kind != NodeKind::Input && !graph[id].is_always_anchor();
}

class Call {
 public:
  Call(const Graph& graph, const Node& call)
      : op_(*call.as<attributes::Library>().op),
        input_(call.operands[0]),
        weight_(call.operands[1]),
        // The last operand is no tensor, and only says which of the others are there.
        bias_(call.operands.size() == 4 ? call.operands[2] : -1),
        depth_axis_(op_.name == "linear" ? 1 : 0),
        input_shape_(graph[input_].shape),
        weight_shape_(graph[weight_].shape) {}

  std::string_view why_library(const Graph& graph, const ProductJudge& judge) const {
    const DataType dtype = graph[input_].dtype;
    if (dtype != DataType::Half && dtype != DataType::BFloat16) return "its operands are not 16-bit floats";
    if (weight_shape_.size() != 2) return "its weight is not one matrix";
    // The library has the words for such a refusal.
    if (input_shape_.back() != weight_shape_[depth_axis_] ||
        (bias_ >= 0 && !stretches_to(graph[bias_].shape, op_.results[0].shape)))
      return "its operands' sizes do not agree";
    if (graph[input_].elements() == 0 || graph[weight_].elements() == 0) return "an operand has no elements";
    const std::string_view reason = judge(op_, sizes(is_computed(graph, weight_)));
    return reason.empty() ? fault_in_layout(graph, weight_, depth_axis_) : reason;
  }

  /// Adds the product, with its bias, in the shape of the result and in Float.
  NodeId add_to(Graph& graph) const {
    const auto [rows, features, depth, _] = sizes(false);
    const NodeId input = add_reshape(graph, input_, {rows, depth});
    const NodeId weight = depth_axis_ == 1 ? weight_ : add_permute(graph, weight_, Shape{1, 0});
    const Shape& shape = op_.results[0].shape;
    const NodeId sums = graph.add({NodeKind::Product, DataType::Float, {rows, features}, {input, weight}});
    const NodeId shaped = add_reshape(graph, sums, shape);
    if (bias_ < 0) return shaped;
    const NodeId bias = graph.add({NodeKind::Cast, DataType::Float, graph[bias_].shape, {bias_}});
    const NodeId stretched = add_view(graph, bias, shape, broadcast_map(graph[bias].shape, shape));
    return graph.add(elementwise_node(op_named("add"), DataType::Float, shape, {shaped, stretched}));
  }

 private:
  ProductSizes sizes(bool computes_weight) const {
    return {product(input_shape_) / input_shape_.back(), weight_shape_[1 - depth_axis_], input_shape_.back(),
            computes_weight};
  }

  const LibraryOp& op_;
  NodeId input_;
  NodeId weight_;
  NodeId bias_;
  size_t depth_axis_;
  Shape input_shape_;
  Shape weight_shape_;
};

}  // namespace

bool is_product_call(const Node& node) {
  const auto* library = node.if_is<attributes::Library>();
  return library && (library->op->name == "matmul" || library->op->name == "linear");
}

Graph generate_products(Graph graph, const ProductJudge& judge) {
  return transform_nodes(std::move(graph), [&](Graph& made, NodeId /*old_id*/, Node& node) {
    if (is_product_call(node)) node.as<attributes::Library>().reason = Call(made, node).why_library(made, judge);
    if (node.kind != NodeKind::Result) return;
    const Node& call = made[node.operands[0]];
    if (!is_product_call(call) || !call.as<attributes::Library>().reason.empty()) return;
    node = {.kind = NodeKind::Cast,
            .dtype = node.dtype,
            .shape = node.shape,
            .operands = {Call(made, call).add_to(made)},
            .tensor_name = node.tensor_name};
  });
}

}  // namespace nvfuser
