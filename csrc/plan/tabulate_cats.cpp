#include "plan/tabulate_cats.h"

#include <algorithm>
#include <limits>

#include "plan/renaming.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

constexpr int64_t kNoEnd = std::numeric_limits<int32_t>::max();
/// Every driver takes 4 KB of arguments. This leaves some for scalars and sizes.
constexpr int64_t kMostArgumentBytes = 3584;
/// A pointer, and the strides and limits that go with it.
constexpr int64_t kBytesOfAccess = 32;

/// The value of a cat at the positions from `start` up to `end`.
struct Stretch {
  ValueId value;
  int64_t start;
  int64_t end;
};
using Stretches = std::span<const Stretch>;

Index without_constant(const Index& index) { return {index.terms(), 0}; }

/// The position at which a bound changes sides, if it tests nothing but the position.
std::optional<int64_t> edge_of(const Bound& bound, const Index& position) {
  if (without_constant(bound.index) != position) return std::nullopt;
  return bound.limit.value - bound.index.constant().value;
}

bool holds_throughout(const Bound& bound, const Index& position, const Stretch& stretch) {
  const std::optional<int64_t> edge = edge_of(bound, position);
  return edge && (bound.is_upper ? stretch.end <= *edge : stretch.start >= *edge);
}

/// A tree of choices by one position.
struct Cat {
  Index position;
  std::vector<Stretch> stretches;
  std::vector<ValueId> choices;

  void add(const Dataflow& flow, const Stretch& stretch) {
    if (stretch.start >= stretch.end) return;
    const Flow& value = flow[stretch.value];
    int64_t cut = stretch.end;
    bool is_cut = value.kind == FlowKind::Choose;
    for (const Bound& bound : value.when.bounds()) {
      const std::optional<int64_t> edge = edge_of(bound, position);
      is_cut &= edge && (bound.is_upper || *edge <= stretch.start);
      if (edge && bound.is_upper) cut = std::clamp(*edge, stretch.start, cut);
    }
    if (!is_cut) return stretches.push_back(stretch);
    choices.push_back(stretch.value);
    add(flow, {value.operands[0], stretch.start, cut});
    add(flow, {value.operands[1], cut, stretch.end});
  }
};

/// The threads of a warp take turns to read different entries of a table. For a few narrow pieces, testing each is
/// quicker, unless a thread keeps to one piece as it goes down the columns.
bool changes_often_in_warp(const Workload& work, const Cat& cat) {
  if (!work.columns_are_inner && work.columns > 1 && !cat.position.mentions(Workload::kColumn)) return false;
  const Symbol fastest = work.columns_are_inner ? Workload::kColumn : Workload::kRow;
  const int64_t extent = work.columns_are_inner ? work.columns : work.rows;
  int64_t changes = 0;
  auto previous = cat.stretches.begin();
  for (int64_t element = 0; element < std::min(extent, fitted::kElementsInWarp); ++element) {
    const int64_t at = cat.position.evaluate([&](const Atom& atom) { return atom.symbol == fastest ? element : 0; });
    const auto own = std::ranges::upper_bound(cat.stretches, at, {}, &Stretch::end);
    changes += std::exchange(previous, own) != own ? 1 : 0;
  }
  return changes > fitted::kMostPiecesInWarp;
}

/// The cats that are worth a table, by their outermost choices.
std::map<ValueId, Cat> find_cats(const Workload& work, int64_t least_pieces) {
  const Dataflow& flow = work.flow;
  std::map<ValueId, Cat> cats;
  std::vector<bool> is_taken(flow.size());
  for (ValueId id = flow.size(); id-- > 0;) {
    if (flow[id].kind != FlowKind::Choose || is_taken[id] || flow[id].when.is_true() || !flow[id].gathered.empty())
      continue;
    Cat cat{without_constant(flow[id].when.bounds()[0].index)};
    const Range range = cat.position.range();
    if (cat.position.is_constant() || range.min <= -kNoEnd || range.max >= kNoEnd) continue;
    cat.add(flow, {id, range.min, range.max + 1});
    for (const ValueId choice : cat.choices) is_taken[choice] = true;
    const int64_t pieces = std::ssize(cat.stretches);
    if (pieces >= least_pieces && (pieces > fitted::kMostCatPieces || !changes_often_in_warp(work, cat)))
      cats.emplace(id, std::move(cat));
  }
  return cats;
}

/// Writes the values of one cat at the end of a workload that has its pieces.
class Merger {
 public:
  Merger(const Graph& graph, Workload& work, NodeId cat, const Index& position, int64_t least_pieces)
      : graph_(graph), work_(work), flow_(work.flow), cat_(cat), position_(position), least_pieces_(least_pieces) {}

  /// One value that is each of these along its stretch.
  ValueId merged(Stretches all) {
    std::vector<int64_t> key;
    for (const Stretch& stretch : all) key.insert(key.end(), {stretch.value, stretch.end});
    if (const auto found = merged_.find(key); found != merged_.end()) return found->second;
    std::vector<Stretch> runs;
    for (Stretches rest = all; !rest.empty();) {
      const auto is_alike = [&](const Stretch& other) { return are_alike(rest[0].value, other.value); };
      const Stretches run(rest.begin(), std::find_if_not(rest.begin() + 1, rest.end(), is_alike));
      if (const std::optional<ValueId> one = as_one(run)) {
        runs.push_back({*one, run.front().start, run.back().end});
      } else {
        runs.insert(runs.end(), run.begin(), run.end());
      }
      rest = rest.subspan(run.size());
    }
    ValueId value = runs.back().value;
    for (size_t i = runs.size() - 1; i-- > 0;)
      value = add({FlowKind::Choose, flow_[value].dtype, cat_, {runs[i].value, value}, {}, before(runs[i].end)});
    return merged_[std::move(key)] = value;
  }

  /// The loads that a table has taken over, each with the load that reads through it.
  std::map<ValueId, ValueId> replaced;

 private:
  ValueId add(Flow value) {
    flow_.values.push_back(std::move(value));
    return flow_.size() - 1;
  }

  Condition before(int64_t end) const { return Condition::below(position_, Number::dynamic(end)); }

  bool is_plain_load(ValueId id) const {
    return flow_[id].kind == FlowKind::Load && flow_[id].gathered.empty() && !work_.tables.contains(id);
  }

  bool are_alike(ValueId a, ValueId b) const {
    if (a == b || (is_plain_load(a) && is_plain_load(b))) return true;
    const auto dtype_of = [&](ValueId id) { return flow_[id].dtype; };
    const Node& first = graph_[flow_[a].node];
    const Node& second = graph_[flow_[b].node];
    return flow_[a].kind == FlowKind::Apply && flow_[b].kind == FlowKind::Apply && first.op() == second.op() &&
           first.stays_unrounded() == second.stays_unrounded() &&
           std::ranges::equal(flow_[a].operands, flow_[b].operands, {}, dtype_of, dtype_of);
  }

  std::optional<ValueId> as_one(Stretches run) {
    const ValueId first = run[0].value;
    if (std::ranges::all_of(run, [&](const Stretch& stretch) { return stretch.value == first; })) return first;
    if (std::ssize(run) < least_pieces_) return std::nullopt;
    if (flow_[first].kind == FlowKind::Load) return tabled_load(run);
    Flow applied = flow_[first];
    for (size_t position = 0; position < applied.operands.size(); ++position) {
      std::vector<Stretch> operands(run.begin(), run.end());
      for (Stretch& stretch : operands) stretch.value = flow_[stretch.value].operands[position];
      applied.operands[position] = merged(operands);
    }
    return add(std::move(applied));
  }

  /// A condition under which each load's own holds along its stretch, and that fails beyond the run.
  std::optional<Condition> shared_condition(Stretches run) const {
    Condition shared;
    for (const Stretch& stretch : run) {
      for (const Bound& bound : flow_[stretch.value].when.bounds()) {
        if (holds_throughout(bound, position_, stretch)) continue;
        const auto has_it = [&](const Stretch& other) {
          return std::ranges::count(flow_[other.value].when.bounds(), bound) != 0;
        };
        if (!std::ranges::all_of(run, has_it)) return std::nullopt;
        shared &= Condition::of_bounds({bound});
      }
    }
    return shared & Condition::at_least(position_, Number::dynamic(run.front().start)) & before(run.back().end);
  }

  static int64_t scale_in(const Index& offset, const Atom& atom) {
    const auto found = std::ranges::find_if(offset.terms(), [&](const Term& term) { return *term.atom == atom; });
    return found == offset.terms().end() ? 0 : int64_t{found->scale.value};
  }

  std::optional<ValueId> tabled_load(Stretches run) {
    const std::optional<Condition> when = shared_condition(run);
    if (!when) return std::nullopt;
    // The terms that all the offsets share stay in the index, where they show that a vector is contiguous.
    std::vector<Term> shared;
    std::vector<Term> differing;
    for (const Stretch& stretch : run) {
      for (const Term& term : flow_[stretch.value].index.terms()) {
        const auto is_same = [&](const Term& other) { return *other.atom == *term.atom; };
        if (std::ranges::any_of(shared, is_same) || std::ranges::any_of(differing, is_same)) continue;
        const auto has_it = [&](const Stretch& other) {
          return scale_in(flow_[other.value].index, *term.atom) == term.scale.value;
        };
        (std::ranges::all_of(run, has_it) ? shared : differing).push_back(term);
      }
    }
    PieceTable table{.cat = cat_, .grain = Node::kVectorBytes};
    Range range;
    int64_t multiple = 0;
    for (const Stretch& stretch : run) {
      const Flow& load = flow_[stretch.value];
      const bool is_last = &stretch == &run.back();
      PieceTable::Piece piece{load.node, is_last ? kNoEnd : stretch.end, {load.index.constant().value}};
      std::vector<Term> own = differing;
      for (Term& term : own) term.scale = piece.terms.emplace_back(scale_in(load.index, *term.atom));
      if (std::ranges::any_of(piece.terms, [](Traced term) { return magnitude(term) >= kNoEnd; })) return std::nullopt;
      const Index part(own, load.index.constant());
      range = {smaller(range.min, part.range().min), larger(range.max, part.range().max)};
      multiple = gcd(multiple, part.multiple());
      if (!is_last) table.grain = std::gcd(table.grain, stretch.end);
      table.pieces.push_back(std::move(piece));
    }
    const Flow& first = flow_[run[0].value];
    Flow load{
        .kind = FlowKind::Load, .dtype = first.dtype, .node = first.node, .when = *when, .coordinates = {position_}};
    // Only its divisors up to a vector matter, and a larger one would tie the kernel's text to these sizes.
    load.index = Index(shared, 0) + Index::symbol(PieceTable::kOffset, range, std::gcd(multiple, Node::kVectorBytes));
    for (const Term& term : differing) load.coordinates.emplace_back(Term{term.atom, 1});
    const ValueId id = add(std::move(load));
    work_.tables.emplace(id, std::move(table));
    for (const Stretch& stretch : run) replaced[stretch.value] = id;
    return id;
  }

  const Graph& graph_;
  Workload& work_;
  Dataflow& flow_;
  NodeId cat_;
  const Index& position_;
  int64_t least_pieces_;
  std::map<std::vector<int64_t>, ValueId> merged_;
};

int64_t argument_bytes(const Workload& work) {
  int64_t bytes = (std::ranges::count(work.flow.values, FlowKind::Load, &Flow::kind) + std::ssize(work.flow.writes)) *
                  kBytesOfAccess;
  for (const auto& entry : work.tables) bytes += entry.second.bytes();
  return bytes;
}

}  // namespace

Workload tabulate_cats(const Graph& graph, Workload work, int64_t least_pieces) {
  if (std::ranges::count(work.flow.values, FlowKind::Choose, &Flow::kind) < least_pieces - 1) return work;
  std::map<ValueId, Cat> cats = find_cats(work, least_pieces);
  if (cats.empty()) return work;
  Workload tabled = work;
  tabled.flow.values.clear();
  std::vector<ValueId> renamed;
  std::map<ValueId, ValueId> replaced;
  for (ValueId id = 0; id < work.flow.size(); ++id) {
    if (const auto found = cats.find(id); found != cats.end()) {
      Cat& cat = found->second;
      for (Stretch& stretch : cat.stretches) stretch.value = renamed[stretch.value];
      Merger merger(graph, tabled, work.flow[id].node, cat.position, least_pieces);
      renamed.push_back(merger.merged(cat.stretches));
      replaced.merge(merger.replaced);
      continue;
    }
    renamed.push_back(tabled.flow.size());
    Flow& value = tabled.flow.values.emplace_back(work.flow[id]);
    rename(value.operands, renamed);
    rename(value.gathered, renamed);
  }
  rename_uses(tabled, renamed);
  // A table is read in the order that its pieces were.
  for (const ValueId id : std::exchange(tabled.transposed, {})) {
    const ValueId load = replaced.contains(id) ? replaced[id] : id;
    if (std::ranges::count(tabled.transposed, load) == 0) tabled.transposed.push_back(load);
  }
  remove_dead_values(tabled);
  if (tabled.tables.empty() || argument_bytes(tabled) > kMostArgumentBytes) return work;
  tabled.variations = variations_of(tabled.flow);
  return tabled;
}

}  // namespace nvfuser
