#include "partition/matmul_work.h"

#include <algorithm>
#include <numeric>

#include "partition/matmul_space.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

using Kind = MatmulWork::Result::Kind;

/// A panel is made of boxes of this many columns, and the widest `wgmma` takes four.
constexpr int64_t kBoxColumns = 64;
constexpr int64_t kMostColumns = 256;

class Analysis {
 public:
  Analysis(const Graph& graph, int32_t kernel, const std::vector<bool>& is_anchor)
      : graph_(graph),
        kernel_(kernel),
        anchors_(anchors_of_matmul(graph, kernel)),
        standings_(standings_towards(graph, kernel)) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      const bool is_inside = standings_[id] == Standing::Inside;
      is_loaded_.push_back(is_inside ? graph[id].is_always_anchor() : is_anchor[id]);
      if (is_inside && is_loaded_[id]) work_.held.push_back(id);
    }
  }

  std::optional<MatmulWork> run(const std::vector<bool>& is_stored) && {
    if (!lay_out_panels()) return std::nullopt;
    for (const NodeId id : anchors_) {
      const bool is_product = graph_[id].kind == NodeKind::Matmul;
      if (is_product && is_stored[id]) add_product(id);
      if (!is_product && (is_stored[id] || is_loaded_[id]) && !add_result(id, is_stored[id])) return std::nullopt;
    }
    work_.flow = evaluate_reads(graph_, reads_, is_loaded_);
    for (size_t next = 0; MatmulWork::Result& result : work_.results) {
      while (std::ssize(result.values) < work_.width) result.values.push_back(work_.flow.writes[next++].value);
    }
    for (ValueId id = 0; id < work_.flow.size(); ++id) {
      if (work_.flow[id].kind == FlowKind::Load && !can_load(id)) return std::nullopt;
    }
    return work_.least_panel * std::ssize(work_.panels) <= kMostColumns ? std::optional(std::move(work_))
                                                                        : std::nullopt;
  }

 private:
  NodeId evaluated_for(NodeId id) const {
    return graph_[id].if_is<attributes::Reduction>() ? graph_[id].operands[0] : id;
  }
  Index row() const { return Index::counter(MatmulWork::kRow, work_.batch * work_.rows); }
  Index column(int64_t element) const {
    return Index::counter(MatmulWork::kVector, work_.columns / work_.width) * work_.width + element;
  }

  /// The first anchor that is no product says how many columns the epilogue has.
  bool lay_out_panels() {
    const auto& first = graph_[anchors_[0]].as<attributes::Matmul>();
    work_.batch = first.batch;
    work_.rows = first.rows;
    work_.columns = first.columns;
    work_.least_panel = kBoxColumns;
    const auto is_product = [&](NodeId id) { return graph_[id].kind == NodeKind::Matmul; };
    if (const auto other = std::ranges::find_if_not(anchors_, is_product); other != anchors_.end()) {
      const std::optional<MatmulSides> sides = sides_of(graph_, kernel_, evaluated_for(*other));
      if (!sides || sides->padding > 0 || first.columns / sides->column_count() * kBoxColumns > kMostColumns)
        return false;
      work_.columns = sides->column_count();
    }
    work_.width = std::gcd(work_.columns, MatmulWork::kThreadColumns);
    if (work_.columns < first.columns && work_.width < MatmulWork::kThreadColumns) return false;
    const auto is_ready = [&](NodeId operand) { return standings_[operand] == Standing::Before; };
    for (const NodeId id : anchors_) {
      if (!is_product(id)) continue;
      if (!std::ranges::all_of(graph_[id].operands, is_ready)) return false;
      for (int64_t start = 0; start < first.columns; start += work_.columns) work_.panels.push_back({id, start});
    }
    return true;
  }

  void add_product(NodeId id) {
    const Node& node = graph_[id];
    const Number columns = Number::dynamic(node.as<attributes::Matmul>().columns);
    for (const MatmulWork::Panel& panel : work_.panels) {
      if (panel.matmul != id) continue;
      MatmulWork::Result& result = work_.results.emplace_back(MatmulWork::Result{id, Kind::Elements});
      for (int64_t element = 0; element < work_.width; ++element) {
        reads_.push_back({id, unflatten(row() * columns + column(element) + panel.first_column, node.shape)});
        result.offsets.push_back(offset_of(reads_.back().coordinates, node.strides));
      }
    }
  }

  bool add_result(NodeId id, bool is_stored) {
    const Node& node = graph_[id];
    const std::optional<MatmulSides> sides = sides_of(graph_, kernel_, evaluated_for(id));
    if (!sides || sides->column_count() != work_.columns || node.is_mean()) return false;
    MatmulWork::Result result{.node = id, .kind = Kind::Elements, .is_stored = is_stored};
    const auto* reduction = node.if_is<attributes::Reduction>();
    if (reduction) {
      const bool is_partial = node.kind == NodeKind::Partial;
      result.kind = is_partial && !includes_all(reduction->axes, sides->columns) ? Kind::DownColumn : Kind::AlongRow;
      result.span = is_partial ? fitted::kRowPartialColumns : sides->span_within_warp(reduction->axes);
      if (result.span == 0) return false;
      if (result.kind == Kind::AlongRow) work_.least_panel = std::max(work_.least_panel, result.span);
    }
    for (int64_t element = 0; element < work_.width; ++element) {
      std::vector<Index> at = sides->coordinates_at(row(), column(element));
      reads_.push_back({evaluated_for(id), at});
      if (reduction) at = without_axes(std::move(at), reduction->axes);
      if (node.kind == NodeKind::Partial) {
        at.insert(at.begin(), result.kind == Kind::AlongRow ? column(element) / result.span
                                                            : Index::counter(MatmulWork::kBand, node.shape[0]));
      }
      result.offsets.push_back(offset_of(at, node.strides));
    }
    work_.results.push_back(std::move(result));
    return true;
  }

  bool can_load(ValueId id) {
    const Flow& load = work_.flow[id];
    if (standings_[load.node] != Standing::Inside) return standings_[load.node] == Standing::Before;
    if (!load.gathered.empty()) return false;
    if (graph_[load.node].kind == NodeKind::Matmul) return place_sum(id);
    const auto result = std::ranges::find(work_.results, load.node, &MatmulWork::Result::node);
    return result->kind == Kind::AlongRow && load.index - result->offsets[0] == 0;
  }

  bool place_sum(ValueId id) {
    const Flow& load = work_.flow[id];
    const Node& node = graph_[load.node];
    const Index at =
        offset_of(load.coordinates, row_major_strides(node.shape)) - row() * node.as<attributes::Matmul>().columns;
    const int64_t element = floor_mod(at.constant().value, work_.width);
    const Index first = at - element;
    if (at.mentions(MatmulWork::kRow) || first.multiple() % work_.width != 0) return false;
    // A thread's own sums are there under any condition.
    const Condition when = first - column(0) == 0 ? Condition() : load.when;
    const auto is_same = [&](const MatmulWork::Sums& sums) {
      const MatmulWork::Panel& panel = work_.panels[sums.panel];
      return panel.matmul == load.node && sums.when == when && sums.column + panel.first_column - first == 0;
    };
    const auto same = std::ranges::find_if(work_.sums, is_same);
    work_.sum_places[id] = {same - work_.sums.begin(), element};
    return same != work_.sums.end() || add_sums(load.node, first, when);
  }

  /// Tries every vector, unless each reads its own place in a panel.
  bool add_sums(NodeId matmul, const Index& first, const Condition& when) {
    const Index shift = first - column(0);
    const bool is_own = shift.is_constant() && shift.constant().value % work_.columns == 0;
    int64_t panel_start = is_own ? shift.constant().value : Traced(-1);
    for (int64_t own = 0; !is_own && own < work_.columns; own += work_.width) {
      const auto vector = [&](const Atom&) { return own / work_.width; };
      const auto may_hold = [&](const Bound& bound) {
        return bound.index.mentions(MatmulWork::kRow) ||
               (bound.index.evaluate(vector) < bound.limit.value) == bound.is_upper;
      };
      if (!std::ranges::all_of(when.bounds(), may_hold)) continue;
      const int64_t wanted = first.evaluate(vector);
      if (panel_start < 0) panel_start = wanted / work_.columns * work_.columns;
      const int64_t within = wanted - panel_start;
      if (within < 0 || within >= work_.columns) return false;
      while (within / work_.least_panel != own / work_.least_panel) work_.least_panel *= 2;
    }
    const auto panel = std::ranges::find_if(work_.panels, [&](const MatmulWork::Panel& each) {
      return each.matmul == matmul && each.first_column == panel_start;
    });
    if (panel == work_.panels.end()) return false;
    work_.sums.push_back({static_cast<size_t>(panel - work_.panels.begin()), first - panel->first_column, when});
    return true;
  }

  const Graph& graph_;
  int32_t kernel_;
  std::vector<NodeId> anchors_;
  std::vector<Standing> standings_;
  std::vector<bool> is_loaded_;
  std::vector<Anchor> reads_;
  MatmulWork work_;
};

}  // namespace

std::optional<MatmulWork> matmul_work(const Graph& graph, int32_t kernel, const std::vector<bool>& is_anchor,
                                      const std::vector<bool>& is_stored) {
  return Analysis(graph, kernel, is_anchor).run(is_stored);
}

Segment segment_of(const Graph& graph, const MatmulWork& work) {
  const Node& first = graph[work.panels[0].matmul];
  const auto& terms = first.as<attributes::Matmul>().terms;
  const int64_t depth = std::ranges::max(terms, {}, &attributes::Matmul::Term::depth).depth;
  Segment segment{
      .axes = {{work.batch * work.rows, false}, {work.columns * std::ssize(work.panels), false}, {depth, true}},
      .form = Form::Matmul};
  for (const NodeId id : anchors_of_matmul(graph, first.matmul_kernel)) {
    segment.anchors.push_back({id});
    if (graph[id].kind != NodeKind::Matmul) continue;
    for (const NodeId operand : graph[id].operands)
      segment.accesses.push_back({operand, Index::symbol("element", {0, graph[operand].elements() - 1}), false});
  }
  for (const Flow& value : work.flow.values) {
    if (value.kind == FlowKind::Load && std::ranges::count(work.held, value.node) == 0)
      segment.accesses.push_back({value.node, value.index, false});
  }
  for (const MatmulWork::Result& result : work.results) {
    for (const Index& offset : result.offsets) segment.accesses.push_back({result.node, offset, true});
  }
  return segment;
}

}  // namespace nvfuser
