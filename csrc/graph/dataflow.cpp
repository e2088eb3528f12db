#include "graph/dataflow.h"

#include <algorithm>
#include <forward_list>
#include <map>
#include <unordered_map>

#include "support/arena.h"
#include "support/require.h"

namespace nvfuser {
namespace {

using Coordinates = std::vector<Index>;

/// Coordinates under a condition. Equal coordinates have equal numbers, and so do equal conditions, so the operands of
/// an elementwise op are looked up without comparing any index. No coordinates and no condition have the number 0.
struct Place {
  Coordinates at;
  Condition when;
  int32_t at_number = 0;
  int32_t when_number = 0;
};

/// A node, and the two numbers of a place.
using Request = std::array<int32_t, 3>;

struct RequestHash {
  size_t operator()(const Request& request) const { return hash_range(0, request); }
};

using ByRequest = std::pmr::unordered_map<Request, ValueId, RequestHash>;

class Evaluator {
 public:
  Evaluator(const Graph& graph, const std::vector<bool>& is_anchor) : graph_(graph), is_anchor_(is_anchor) {
    flow_.values.reserve(std::min<size_t>(graph.size(), 32));
    memo_.reserve(std::min<size_t>(graph.size(), 64));
  }

  Dataflow run(std::span<const Anchor> anchors) && {
    for (const auto& [id, coordinates] : anchors) {
      const Node& node = graph_[id];
      const Place& place = place_of(coordinates, {});
      Coordinates kept;
      ValueId value = 0;
      const bool reduces = node.kind == NodeKind::Reduce || node.kind == NodeKind::Partial;
      if (reduces) {
        value = add({node.kind == NodeKind::Reduce ? FlowKind::Reduce : FlowKind::Partial,
                     node.dtype,
                     id,
                     {read(node.operands[0], place)}});
        kept = without_axes(coordinates, node.reduction().axes);
        if (node.kind == NodeKind::Partial) kept.insert(kept.begin(), Index::counter(kBlockSymbol, node.shape[0]));
      } else if (node.kind == NodeKind::VectorReduce) {
        value = add({.kind = FlowKind::VectorReduce,
                     .dtype = node.dtype,
                     .node = id,
                     .operands = {read(node.operands[0], place)},
                     .neighbours = graph_[node.operands[0]].shape.back()});
        kept = without_axes(coordinates, node.reduction().axes);
      } else if (node.kind == NodeKind::Scan) {
        value = add({FlowKind::Scan, node.dtype, id, {read(node.operands[0], place)}});
      } else if (node.kind == NodeKind::Scatter || node.kind == NodeKind::Placed) {
        flow_.writes.push_back(scattered(id, place));
        continue;
      } else {
        value = compute(id, place);
      }
      own_[id] = value;
      flow_.writes.push_back(
          {id, value, offset_of(reduces || node.kind == NodeKind::VectorReduce ? kept : coordinates, node.strides)});
    }
    return std::move(flow_);
  }

  Dataflow run_reads(std::span<const Anchor> reads) && {
    for (const auto& [id, coordinates] : reads) flow_.writes.push_back({id, read(id, place_of(coordinates, {}))});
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

  /// The number of an equal part of an earlier place, or else a new one.
  template <class Part>
  int32_t number_of(const Place& place, Part Place::* part, int32_t Place::* number, size_t hash) {
    for (auto [at, end] = places_by_hash_.equal_range(hash); at != end; ++at) {
      if (at->second->*part == place.*part) return at->second->*number;
    }
    places_by_hash_.emplace(hash, &place);
    return static_cast<int32_t>(places_by_hash_.size());
  }

  const Place& place_of(Coordinates at, Condition when) {
    Place& place = places_.emplace_front(Place{std::move(at), std::move(when)});
    size_t hash = 0;
    for (const Index& coordinate : place.at) hash = hash_combine(hash, coordinate.hash() + 1);
    // The lowest bit keeps the two kinds of hash apart.
    if (!place.at.empty()) place.at_number = number_of(place, &Place::at, &Place::at_number, 2 * hash);
    if (!place.when.is_true())
      place.when_number = number_of(place, &Place::when, &Place::when_number, 2 * place.when.hash() + 1);
    return place;
  }

  ValueId read(NodeId id, const Place& asked) {
    if (const auto found = own_.find(id); found != own_.end()) return found->second;
    const Node& node = graph_[id];
    // A lone element is always there to read, and a value known everywhere serves under any condition.
    const Place& place = node.shape.empty() ? nowhere_ : asked;
    const Request request{id, place.at_number, place.when_number};
    auto known = memo_.find({id, place.at_number, 0});
    if (known == memo_.end() && place.when_number != 0) known = memo_.find(request);
    if (known != memo_.end()) return known->second;
    const ValueId value = node.kind == NodeKind::Input || is_anchor_[id] ? load(id, place) : compute(id, place);
    memo_.emplace(request, value);
    return value;
  }

  /// An element that is asked for under several conditions, and is there under any, is loaded once and always.
  ValueId load(NodeId id, const Place& place) {
    const Node& node = graph_[id];
    const Request always{id, place.at_number, 0};
    const bool may_share = (!place.when.is_true() || !guarded_loads_.empty()) && is_always_inside(node, place.at);
    if (const auto found = may_share ? guarded_loads_.find(always) : guarded_loads_.end();
        found != guarded_loads_.end()) {
      flow_.values[found->second].when = {};
      return found->second;
    }
    // Until layouts are chosen, a computed tensor counts as row-major.
    const Index offset =
        node.strides.empty() ? offset_of(place.at, row_major_strides(node.shape)) : offset_of(place.at, node.strides);
    const ValueId value = add({.kind = FlowKind::Load,
                               .dtype = node.dtype,
                               .node = id,
                               .index = offset,
                               .when = place.when,
                               .coordinates = place.at});
    if (may_share && !place.when.is_true()) guarded_loads_.emplace(always, value);
    return value;
  }

  /// The range of a digit or of a gathered index holds only under its condition.
  bool is_always_inside(const Node& node, const Coordinates& at) const {
    const auto is_inside = [&](const Index& coordinate, int64_t extent) {
      const auto is_plain = [&](const Term& term) {
        return term.atom->is_symbol() && !gathered_.contains(term.atom->symbol);
      };
      const Range range = coordinate.range();
      return std::ranges::all_of(coordinate.terms(), is_plain) && range.min >= 0 && range.max < extent;
    };
    return std::ranges::equal(at, node.shape, is_inside);
  }

  ValueId compute(NodeId id, const Place& place) {
    const Coordinates& at = place.at;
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
        for (const NodeId operand : node.operands) operands.push_back(read(operand, place));
        if (node.op() && node.op()->result == Result::Moved) return operands[0];
        return add({FlowKind::Apply, node.dtype, id, std::move(operands)});
      }
      case NodeKind::View:
        return view(id, 0, at_coordinates(at), place.when);
      case NodeKind::Gather: {
        const int64_t axis = node.as<attributes::Indexed>().axis;
        Coordinates from = at;
        const ValueId checked = checked_index(id, node.operands[1], graph_[node.operands[0]].shape[axis], place);
        from[axis] = flow_[checked].index;
        return read(node.operands[0], place_of(std::move(from), place.when));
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
    const ValueId value = read(node.operands[piece], place_of(substitute(map.coordinates, at), when & valid));
    if (is_last || valid.is_true()) return value;
    return add({FlowKind::Choose, node.dtype, id, {value, view(id, piece + 1, at, when)}, {}, valid});
  }

  Write scattered(NodeId id, const Place& place) {
    const Coordinates& at = place.at;
    const Node& node = graph_[id];
    const auto& how = node.as<attributes::Scatter>();
    const auto offset_at = [&](const Coordinates& coordinates) {
      return offset_of(substitute(how.place, at_coordinates(coordinates)), node.strides);
    };
    const auto operands = std::span(node.operands).subspan(node.kind == NodeKind::Scatter ? 1 : 0);
    if (operands.size() == 1) return {id, read(operands[0], place), offset_at(at)};
    const ValueId checked = checked_index(id, operands[1], how.extent, place);
    Coordinates to = at;
    to[how.axis] = flow_[checked].index;
    const Index offset = offset_at(to);
    // The index is checked even where the axis has one position, which the offset then does not mention.
    const ValueId address =
        add({.kind = FlowKind::Position, .dtype = DataType::Int, .node = id, .index = offset, .gathered = {checked}});
    return {id, read(operands[0], place), offset, address, how.combiner};
  }

  /// The index of a gather or a scatter, whose symbol stands for the coordinate that it names.
  ValueId checked_index(NodeId id, NodeId index, int64_t extent, const Place& place) {
    const ValueId asked = read(index, place);
    const Symbol name = fmt::format("index{}", flow_.size());
    const Index symbol = Index::symbol(name, {0, extent - 1});
    const ValueId checked = add({FlowKind::CheckedIndex, DataType::Int, id, {asked}, symbol, place.when});
    gathered_[name] = checked;
    return checked;
  }

  const Graph& graph_;
  const std::vector<bool>& is_anchor_;
  Dataflow flow_;
  const Place nowhere_;
  Arena arena_;
  std::pmr::forward_list<Place> places_{&arena_};
  std::pmr::unordered_multimap<size_t, const Place*> places_by_hash_{&arena_};
  std::pmr::unordered_map<NodeId, ValueId> own_{&arena_};
  ByRequest memo_{&arena_};
  /// The key is a load's request without its condition.
  ByRequest guarded_loads_{&arena_};
  std::map<Symbol, ValueId> gathered_;
};

}  // namespace

bool Flow::mentions(Symbol symbol) const {
  return index.mentions(symbol) || when.mentions(symbol) ||
         std::ranges::any_of(coordinates, [&](const Index& coordinate) { return coordinate.mentions(symbol); });
}

const Shape& domain_of(const Graph& graph, NodeId anchor) {
  const Node& node = graph[anchor];
  if (node.kind == NodeKind::Scatter) return graph[node.operands[1]].shape;
  const bool has_own_shape = node.kind != NodeKind::Placed && !node.if_is<attributes::Reduction>();
  return has_own_shape ? node.shape : graph[node.operands[0]].shape;
}

Dataflow evaluate(const Graph& graph, std::span<const Anchor> anchors, const std::vector<bool>& is_anchor) {
  return Evaluator(graph, is_anchor).run(anchors);
}

Dataflow evaluate_reads(const Graph& graph, std::span<const Anchor> reads, const std::vector<bool>& is_anchor) {
  return Evaluator(graph, is_anchor).run_reads(reads);
}

}  // namespace nvfuser
