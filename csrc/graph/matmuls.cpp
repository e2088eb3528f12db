#include "graph/matmuls.h"

#include <algorithm>

#include "graph/views.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

using Matmul = attributes::Matmul;

/// TMA needs addresses and strides in multiples of this many 16-bit elements.
constexpr int64_t kGrain = Node::kVectorBytes / 2;
/// This leaves room for the tiles that reach beyond an edge.
constexpr int64_t kMostCoordinates = int64_t{1} << 30;
/// A term has a few casts, views and scales. The limit keeps a long chain of additions from filling the stack.
constexpr int64_t kMostNodesInSum = 16 * fitted::kMostMatmulTerms;

StridedView view_of(const Graph& graph, const Node& call, size_t position) {
  const StridedView& view = call.as<attributes::Library>().views[position];
  const Node& base = graph[call.operands[position]];
  return view.is_whole ? StridedView{base.shape, base.strides} : view;
}

/// Joins the first `count` axes into one, if one stride can walk them.
std::optional<StridedView> with_first_joined(const StridedView& view, size_t count) {
  int64_t extent = 1;
  int64_t stride = 0;
  for (size_t axis = count; axis-- > 0;) {
    if (view.shape[axis] == 1) continue;
    if (extent == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * extent) return std::nullopt;
    extent *= view.shape[axis];
  }
  StridedView joined{{extent}, {stride}, view.offset};
  for (size_t axis = count; axis < view.shape.size(); ++axis) {
    joined.shape.push_back(view.shape[axis]);
    joined.strides.push_back(view.strides[axis]);
  }
  return joined;
}

/// The view as [batch, two axes], having stretched it to the result's batch axes.
std::optional<StridedView> as_batch(StridedView view, std::span<const int64_t> batch) {
  const size_t missing = batch.size() + 2 - view.shape.size();
  view.shape.insert(view.shape.begin(), missing, 1);
  view.strides.insert(view.strides.begin(), missing, 0);
  for (size_t axis = 0; axis < batch.size(); ++axis) {
    if (view.shape[axis] != 1 && view.shape[axis] != batch[axis]) return std::nullopt;
    if (view.shape[axis] == 1) view.strides[axis] = 0;
    view.shape[axis] = batch[axis];
  }
  return with_first_joined(view, batch.size());
}

/// `view` is [batch, rows or columns, depth].
std::optional<Matmul::Matrix> as_matrix(const Node& base, const StridedView& view) {
  if (base.alignment < Node::kVectorBytes || view.offset % kGrain != 0 || view.strides[0] % kGrain != 0)
    return std::nullopt;
  for (const size_t inner : {2, 1}) {
    const size_t outer = 3 - inner;
    const int64_t stride = view.shape[outer] == 1 ? round_up(view.shape[inner], kGrain) : view.strides[outer];
    if ((view.strides[inner] == 1 || view.shape[inner] == 1) && stride > 0 && stride % kGrain == 0)
      return Matmul::Matrix{view.offset, view.strides[0], stride, inner == 1};
  }
  return std::nullopt;
}

bool keeps_order(const Graph& graph, const Node& view) {
  if (!is_plain_view(view) || view.elements() != graph[view.operands[0]].elements()) return false;
  return offset_of(view.maps()[0].coordinates, row_major_strides(graph[view.operands[0]].shape)) -
             offset_of(coordinates_of(view.shape), row_major_strides(view.shape)) ==
         0;
}

std::optional<double> finite_constant(const Graph& graph, NodeId id) {
  while (is_plain_view(graph[id])) id = graph[id].operands[0];
  const auto* known = graph[id].if_is<attributes::Constant>();
  const auto* value = known ? std::get_if<double>(&known->value) : nullptr;
  return value && std::isfinite(static_cast<float>(*value)) ? std::optional(*value) : std::nullopt;
}

class SumReader {
 public:
  explicit SumReader(const Graph& graph) : graph_(graph), uses_(graph.use_counts()) {}

  std::optional<SumOfProducts> largest_with(NodeId result) {
    std::optional<SumOfProducts> largest;
    for (NodeId id = result, user = id + 1; uses_[id] == 1 && user < graph_.size(); ++user) {
      if (std::ranges::count(graph_[user].operands, id) == 0) continue;
      id = user;
      terms_.clear();
      nodes_left_ = kMostNodesInSum;
      if (graph_[id].is_always_anchor()) break;
      if (!(graph_[id].computes("add") || graph_[id].computes("fma")) || !read(id, 1, true)) continue;
      if (std::optional<SumOfProducts> sum = joined(id)) largest = std::move(sum);
    }
    return largest;
  }

 private:
  struct Term {
    NodeId result;
    Node matmul;
    double scale;
  };

  bool read(NodeId id, double scale, bool is_total = false) {
    const Node& node = graph_[id];
    if ((!is_total && uses_[id] != 1) || nodes_left_-- <= 0) return false;
    if (node.kind == NodeKind::Result) {
      std::variant<Node, std::string_view> matmul = as_matmul(graph_, id);
      if (matmul.index() == 0) terms_.push_back({id, std::get<Node>(std::move(matmul)), scale});
      return !terms_.empty() && terms_.back().result == id;
    }
    // A narrow type on the way is the products' own, so going without its rounding only adds precision.
    if (node.kind == NodeKind::Cast || keeps_order(graph_, node))
      return read(node.operands[0], scale) && (node.dtype == DataType::Float || node.dtype == terms_[0].matmul.dtype);
    if (node.dtype != DataType::Float) return false;
    if (node.computes("add")) return read(node.operands[0], scale) && read(node.operands[1], scale);
    if (!node.computes("mul") && !(node.computes("fma") && read(node.operands[2], scale))) return false;
    for (const size_t side : {0, 1}) {
      if (const std::optional<double> factor = finite_constant(graph_, node.operands[side]))
        return read(node.operands[1 - side], scale * *factor);
    }
    return false;
  }

  /// The sum is rounded to the products' type, so in Half it may overflow only where it would have anyway.
  bool may_round(NodeId total, DataType dtype) const {
    if (dtype == DataType::BFloat16) return true;
    const auto user = std::ranges::find_if(
        graph_.nodes, [&](const Node& node) { return std::ranges::count(node.operands, total) != 0; });
    return uses_[total] == 1 && user != graph_.nodes.end() && user->kind == NodeKind::Cast && user->dtype == dtype;
  }

  /// Scaled terms come first, and share their scale. The bias is added last, so its term must have none.
  std::optional<SumOfProducts> joined(NodeId total) {
    std::ranges::stable_partition(terms_, [](const Term& term) { return term.scale != 1; });
    SumOfProducts sum{total, terms_[0].matmul, total};
    auto& whole = sum.matmul.as<Matmul>();
    if (terms_.size() < 2 || std::ssize(terms_) > fitted::kMostMatmulTerms || !may_round(total, sum.matmul.dtype))
      return std::nullopt;
    sum.matmul.shape = graph_[total].shape;
    sum.matmul.strides = row_major_strides(sum.matmul.shape);
    sum.matmul.tensor_name = -1;
    sum.matmul.operands.clear();
    whole.terms.clear();
    whole.bias.reset();
    NodeId bias = -1;
    for (size_t i = 0; i < terms_.size(); ++i) {
      const auto& [result, node, scale] = terms_[i];
      const auto& own = node.as<Matmul>();
      if (node.dtype != sum.matmul.dtype || own.batch != whole.batch || own.rows != whole.rows ||
          own.columns != whole.columns || (scale != 1 && scale != terms_[0].scale) ||
          (own.bias && (whole.bias || scale != 1)))
        return std::nullopt;
      whole.terms.push_back(own.terms[0]);
      if (i + 1 == terms_.size() || terms_[i + 1].scale != scale) whole.terms.back().factor = scale;
      sum.matmul.operands.insert(sum.matmul.operands.end(), node.operands.begin(), node.operands.begin() + 2);
      if (own.bias) std::tie(whole.bias, bias) = std::pair(own.bias, node.operands[2]);
      sum.first = std::min(sum.first, result);
    }
    if (bias >= 0) sum.matmul.operands.push_back(bias);
    return sum;
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<Term> terms_;
  int64_t nodes_left_ = 0;
};

}  // namespace

std::variant<Node, std::string_view> as_matmul(const Graph& graph, NodeId result) {
  Node node = graph[result];
  const Node& call = graph[node.operands[0]];
  const std::string& name = call.as<attributes::Library>().op->name;
  if (name != "matmul" && name != "linear") return "it is no matrix product";
  // The last operand is no tensor, and only says which of the others are there.
  node.operands.assign(call.operands.begin(), call.operands.end() - 1);
  const auto has_own_type = [&](NodeId operand) { return graph[operand].dtype == node.dtype; };
  if ((node.dtype != DataType::Half && node.dtype != DataType::BFloat16) ||
      !std::ranges::all_of(node.operands, has_own_type))
    return "its operands are not 16-bit floats";
  StridedView a = view_of(graph, call, 0);
  StridedView b = view_of(graph, call, 1);
  const size_t rank = b.shape.size();
  if (a.shape.size() < 2 || rank < 2 || (name == "linear" && rank > 2)) return "an operand is no matrix";
  if (name == "matmul") {
    std::swap(b.shape[rank - 2], b.shape[rank - 1]);
    std::swap(b.strides[rank - 2], b.strides[rank - 1]);
  }
  if (product(a.shape) == 0 || product(b.shape) == 0) return "an operand has no elements";
  // The library has the words for such a refusal.
  if (a.shape.back() != b.shape.back()) return "its operands' sizes do not agree";
  const std::optional<StridedView> all_rows = rank == 2 ? with_first_joined(a, a.shape.size() - 1) : std::nullopt;
  const std::span batch = std::span(node.shape).first(all_rows ? 0 : node.shape.size() - 2);
  const std::optional<StridedView> first = as_batch(all_rows.value_or(a), batch);
  const std::optional<StridedView> second = as_batch(b, batch);
  if (!first || !second) return "no one stride walks its batch";
  if (std::max(std::ranges::max(first->shape), second->shape[1]) > kMostCoordinates)
    return "TMA has only 32-bit coordinates";
  const std::optional<Matmul::Matrix> left = as_matrix(graph[node.operands[0]], *first);
  const std::optional<Matmul::Matrix> right = as_matrix(graph[node.operands[1]], *second);
  if (!left || !right) return "TMA needs matrices whose rows are dense, and start on multiples of 16 bytes";
  Matmul matmul{first->shape[0], first->shape[1], second->shape[1], {{*left, *right, first->shape[2]}}};
  if (node.operands.size() == 3) {
    const StridedView bias = view_of(graph, call, 2);
    if (bias.shape.empty() || bias.shape.size() > node.shape.size() || bias.shape.back() != matmul.columns ||
        product(bias.shape) != matmul.columns)
      return "its bias is not one row";
    matmul.bias = {{matmul.columns}, {bias.strides.back()}, bias.offset};
  }
  node.kind = NodeKind::Matmul;
  node.attributes = std::move(matmul);
  return node;
}

std::optional<SumOfProducts> sum_of_products(const Graph& graph, NodeId result) {
  return SumReader(graph).largest_with(result);
}

bool share_first_matrix(const Node& first, const Node& second) {
  const auto& own = first.as<Matmul>();
  const auto& other = second.as<Matmul>();
  return first.operands[0] == second.operands[0] && own.terms.size() == 1 && other.terms.size() == 1 &&
         std::tie(own.batch, own.rows, own.columns) == std::tie(other.batch, other.rows, other.columns) &&
         own.terms[0].a == other.terms[0].a && own.terms[0].depth == other.terms[0].depth &&
         own.terms[0].b.is_transposed == other.terms[0].b.is_transposed;
}

}  // namespace nvfuser
