#include "graph/dataflow.h"

#include <algorithm>
#include <map>
#include <memory_resource>
#include <unordered_map>

#include "support/require.h"

namespace nvfuser {
namespace {

using Coordinates = std::vector<Index>;

/// A node at some coordinates, under a condition. A lookup borrows those, and a key owns them.
template <class At, class When>
struct RequestOf {
  NodeId node;
  At at;
  When when;
};
using Request = RequestOf<std::span<const Index>, const Condition&>;
using RequestKey = RequestOf<Coordinates, Condition>;

RequestKey key_of(const Request& request) {
  return {request.node, {request.at.begin(), request.at.end()}, request.when};
}

struct RequestHash {
  using is_transparent = void;

  size_t operator()(const auto& request) const {
    size_t seed = hash_combine(request.when.hash(), request.node);
    for (const Index& coordinate : request.at) seed = hash_combine(seed, coordinate.hash());
    return seed;
  }
};

struct SameRequest {
  using is_transparent = void;

  bool operator()(const auto& a, const auto& b) const {
    return a.node == b.node && std::ranges::equal(a.at, b.at) && a.when == b.when;
  }
};

using ByRequest = std::pmr::unordered_map<RequestKey, ValueId, RequestHash, SameRequest>;

class Evaluator {
 public:
  Evaluator(const Graph& graph, const std::vector<bool>& is_anchor) : graph_(graph), is_anchor_(is_anchor) {}

  Dataflow run(std::span<const Anchor> anchors) && {
    for (const auto& [id, coordinates] : anchors) {
      const Node& node = graph_[id];
      Coordinates kept = coordinates;
      ValueId value = 0;
      if (node.kind == NodeKind::Reduce || node.kind == NodeKind::Partial) {
        value = add({node.kind == NodeKind::Reduce ? FlowKind::Reduce : FlowKind::Partial,
                     node.dtype,
                     id,
                     {read(node.operands[0], coordinates, {})}});
        kept = without_axes(std::move(kept), node.reduction().axes);
        if (node.kind == NodeKind::Partial) kept.insert(kept.begin(), Index::counter(kBlockSymbol, node.shape[0]));
      } else if (node.kind == NodeKind::Scan) {
        value = add({FlowKind::Scan, node.dtype, id, {read(node.operands[0], coordinates, {})}});
      } else if (node.kind == NodeKind::Scatter) {
        flow_.writes.push_back(scattered(id, coordinates));
        continue;
      } else {
        value = compute(id, coordinates, {});
      }
      own_[id] = value;
      flow_.writes.push_back({id, value, offset_of(kept, node.strides)});
    }
    return std::move(flow_);
  }

  Dataflow run_reads(std::span<const Anchor> reads) && {
    for (const auto& [id, coordinates] : reads) flow_.writes.push_back({id, read(id, coordinates, {})});
    return std::move(flow_);
  }

 private:
  ValueId add(Flow value) {
    const auto note = [&](const Atom& atom) {
      const auto found = gathered_.find(atom.symbol);
      if (found != gathered_.end() && std::ranges::count(value.gathered, found->second) == 0) {
        value.gathered.push_back(found->second);
      }
    };
    if (!gathered_.empty()) {
      value.index.for_each_symbol(note);
      value.when.for_each_symbol(note);
    }
    flow_.values.push_back(std::move(value));
    return flow_.size() - 1;
  }

  ValueId read(NodeId id, const Coordinates& at, const Condition& when) {
    if (const auto found = own_.find(id); found != own_.end()) return found->second;
    const Node& node = graph_[id];
    // A lone element is always there to read, and a value known everywhere serves under any condition.
    const Coordinates& place = node.shape.empty() ? no_coordinates_ : at;
    const Condition& needed = node.shape.empty() ? always_ : when;
    auto known = memo_.find(Request{id, place, always_});
    if (known == memo_.end() && !needed.is_true()) known = memo_.find(Request{id, place, needed});
    if (known != memo_.end()) return known->second;
    const Request request{id, place, needed};
    const ValueId value = node.kind == NodeKind::Input || is_anchor_[id] ? load(request) : compute(id, place, needed);
    memo_.emplace(key_of(request), value);
    return value;
  }

  /// An element that is asked for under several conditions, and is there under any, is loaded once and always.
  ValueId load(const Request& request) {
    const Node& node = graph_[request.node];
    const bool may_share = (!request.when.is_true() || !guarded_loads_.empty()) && is_always_inside(request);
    if (const auto found =
            may_share ? guarded_loads_.find(Request{request.node, request.at, always_}) : guarded_loads_.end();
        found != guarded_loads_.end()) {
      flow_.values[found->second].when = {};
      return found->second;
    }
    // Until layouts are chosen, a computed tensor counts as row-major.
    const Index offset = node.strides.empty() ? offset_of(request.at, row_major_strides(node.shape))
                                              : offset_of(request.at, node.strides);
    const ValueId value = add({.kind = FlowKind::Load,
                               .dtype = node.dtype,
                               .node = request.node,
                               .index = offset,
                               .when = request.when,
                               .coordinates = {request.at.begin(), request.at.end()}});
    if (may_share && !request.when.is_true())
      guarded_loads_.emplace(key_of({request.node, request.at, always_}), value);
    return value;
  }

  /// The range of a digit or of a gathered index holds only under its condition.
  bool is_always_inside(const Request& request) const {
    const auto is_inside = [&](const Index& coordinate, int64_t extent) {
      const auto is_plain = [&](const Term& term) {
        return term.atom->is_symbol() && !gathered_.contains(term.atom->symbol);
      };
      const Range range = coordinate.range();
      return std::ranges::all_of(coordinate.terms(), is_plain) && range.min >= 0 && range.max < extent;
    };
    return std::ranges::equal(request.at, graph_[request.node].shape, is_inside);
  }

  ValueId compute(NodeId id, const Coordinates& at, const Condition& when) {
    const Node& node = graph_[id];
    switch (node.kind) {
      case NodeKind::Argument:
      case NodeKind::Constant:
        return add({FlowKind::Leaf, node.dtype, id});
      case NodeKind::Position:
        return add({.kind = FlowKind::Position, .dtype = node.dtype, .node = id, .index = at[0]});
      case NodeKind::Elementwise:
      case NodeKind::Cast: {
        std::vector<ValueId> operands;
        operands.reserve(node.operands.size());
        for (const NodeId operand : node.operands) operands.push_back(read(operand, at, when));
        if (node.op() && node.op()->result == Result::Moved) return operands[0];
        return add({FlowKind::Apply, node.dtype, id, std::move(operands)});
      }
      case NodeKind::View:
        return view(id, 0, at_coordinates(at), when);
      case NodeKind::Gather: {
        const int64_t axis = node.as<attributes::Indexed>().axis;
        Coordinates from = at;
        const ValueId checked = checked_index(id, node.operands[1], graph_[node.operands[0]].shape[axis], at, when);
        from[axis] = flow_[checked].index;
        return read(node.operands[0], from, when);
      }
      default:
        NVF_UNREACHABLE();
    }
  }

  /// The view's value where none of the pieces before `piece` is valid.
  ValueId view(NodeId id, size_t piece, const Substitution& at, const Condition& when) {
    const Node& node = graph_[id];
    const IndexMap& map = node.maps()[piece];
    const bool is_last = piece + 1 == node.maps().size();
    const Condition valid = map.valid.substitute(at);
    if (valid.is_false() && !is_last) return view(id, piece + 1, at, when);
    const ValueId value = read(node.operands[piece], substitute(map.coordinates, at), when & valid);
    if (is_last || valid.is_true()) return value;
    return add({FlowKind::Choose, node.dtype, id, {value, view(id, piece + 1, at, when)}, {}, valid});
  }

  Write scattered(NodeId id, const Coordinates& at) {
    const Node& node = graph_[id];
    const auto& how = node.as<attributes::Scatter>();
    const auto offset_at = [&](const Coordinates& coordinates) {
      return offset_of(substitute(how.place, at_coordinates(coordinates)), node.strides);
    };
    if (node.operands.size() == 2) return {id, read(node.operands[1], at, {}), offset_at(at)};
    const ValueId checked = checked_index(id, node.operands[2], how.extent, at, {});
    Coordinates to = at;
    to[how.axis] = flow_[checked].index;
    const Index offset = offset_at(to);
    // The index is checked even where the axis has one position, which the offset then does not mention.
    const ValueId address =
        add({.kind = FlowKind::Position, .dtype = DataType::Int, .node = id, .index = offset, .gathered = {checked}});
    return {id, read(node.operands[1], at, {}), offset, address, how.combiner};
  }

  /// The index of a gather or a scatter, whose symbol stands for the coordinate that it names.
  ValueId checked_index(NodeId id, NodeId index, int64_t extent, const Coordinates& at, const Condition& when) {
    const ValueId asked = read(index, at, when);
    const Symbol name = fmt::format("index{}", flow_.size());
    const Index symbol = Index::symbol(name, {0, extent - 1});
    const ValueId checked = add({FlowKind::CheckedIndex, DataType::Int, id, {asked}, symbol, when});
    gathered_[name] = checked;
    return checked;
  }

  const Graph& graph_;
  const std::vector<bool>& is_anchor_;
  Dataflow flow_;
  const Coordinates no_coordinates_;
  const Condition always_;
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<NodeId, ValueId> own_{&arena_};
  ByRequest memo_{&arena_};
  /// The key is a load's request without its condition.
  ByRequest guarded_loads_{&arena_};
  std::map<Symbol, ValueId> gathered_;
};

}  // namespace

const Shape& domain_of(const Graph& graph, NodeId anchor) {
  const Node& node = graph[anchor];
  if (node.kind == NodeKind::Scatter) return graph[node.operands[1]].shape;
  return node.kind == NodeKind::Reduce || node.kind == NodeKind::Partial ? graph[node.operands[0]].shape : node.shape;
}

Dataflow evaluate(const Graph& graph, std::span<const Anchor> anchors, const std::vector<bool>& is_anchor) {
  return Evaluator(graph, is_anchor).run(anchors);
}

Dataflow evaluate_reads(const Graph& graph, std::span<const Anchor> reads, const std::vector<bool>& is_anchor) {
  return Evaluator(graph, is_anchor).run_reads(reads);
}

}  // namespace nvfuser
