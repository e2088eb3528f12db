// A planned kernel is a series of sweeps over a thread's share of the tile. A sweep over rows computes what
// is the same along a row; a sweep over elements feeds reductions and writes. Each first loads its operands
// into fragments, so that the loads are in flight together.

#include <algorithm>

#include "ir/require.h"
#include "kernel/all_reduce.h"
#include "kernel/emitter.h"
#include "kernel/lower.h"

namespace nvfuser::kir {
namespace {

const std::string kLane = "lane";

/// The loops that a buffer or a statement spans.
struct Span {
  bool rows = false;
  bool columns = false;
  bool lanes = false;
};

/// One element of a thread's share.
struct Point {
  Index row_step;
  Index column_step;
  /// Of the vector's first lane.
  Index row;
  Index column;
  Index lane;
};

/// A value held in registers at every point of a span.
struct Fragment {
  BufferId buffer;
  Span span;
};

/// What a sweep does with the values that it computes.
struct Sinks {
  std::vector<std::pair<ValueId, Fragment>> kept;
  std::vector<std::pair<ValueId, Accumulator>> accumulated;
  std::vector<const Write*> written;
  std::vector<const Write*> scattered;
};

class PlanLowering {
 public:
  PlanLowering(const Graph& graph, const Workload& work, const Plan& plan)
      : graph_(graph), work_(work), flow_(work.flow), plan_(plan), builder_(graph), varies_by_lane_(lane_variation()) {}

  Kernel lower() && {
    const int64_t tiles = ceil_div(work_.rows, plan_.rows.tile());
    locate_thread(tiles);
    const int passes = static_cast<int>(work_.passes().size());
    for (int phase = 0; phase < passes; ++phase) lower_pass(phase, phase + 1 == passes);
    Sinks per_row;
    for (const Write& write : flow_.writes) {
      if (!write.offset.mentions(Workload::kColumn))
        (write.address < 0 ? per_row.written : per_row.scattered).push_back(&write);
    }
    if (!values_in(per_row).empty()) builder_.guard(is_leader_, [&] { sweep(per_row, false); });

    const char* kind = passes == 0 ? "pointwise" : work_.scan ? "scan" : passes == 1 ? "reduction" : "normalization";
    return std::move(builder_).finish(fmt::format("nvfuser_{}", kind),
                                      {.grid = {tiles, plan_.parts, 1},
                                       .threads = plan_.threads(),
                                       .cluster = plan_.spread == Spread::Cluster ? plan_.parts : 1,
                                       .is_cooperative = plan_.spread == Spread::Grid,
                                       .blocks_per_sm = plan_.blocks_per_sm});
  }

 private:
  // ---- where a thread is

  int64_t team_stride() const { return work_.columns_are_inner ? 1 : plan_.rows.threads; }

  Team team() const {
    constexpr std::array reaches = {Space::Block, Space::Cluster, Space::Grid};
    const int64_t blocks = ceil_div(work_.rows, plan_.rows.tile()) * plan_.parts;
    return {team_stride(),   plan_.columns.threads,
            plan_.threads(), reaches[static_cast<size_t>(plan_.spread)],
            plan_.parts,     blocks};
  }

  void locate_thread(int64_t tiles) {
    const Index thread = builder_.let_builtin("thread", "threadIdx.x", plan_.threads());
    const Index tile = builder_.let_builtin("tile", "blockIdx.x", tiles);
    const Index part = plan_.parts > 1 ? builder_.let_builtin("part", "blockIdx.y", plan_.parts) : 0;
    const Index row_thread = digit(thread, work_.columns_are_inner ? plan_.columns.threads : 1, plan_.rows.threads);
    const Index column_thread = digit(thread, team_stride(), plan_.columns.threads);
    first_row_ = builder_.let_index(plan_.rows.steps == 1 ? "row" : "first_row",
                                    tile * plan_.rows.tile() + row_thread * plan_.rows.lanes);
    first_column_ = part * plan_.columns.tile();
    column_in_tile_ = column_thread * plan_.columns.lanes;
    is_leader_ = Condition::below(column_thread, 1) & Condition::below(part, 1);
    if (plan_.is_resident) enter_tile(first_column_);
  }

  void enter_tile(const Index& start) {
    tile_column_ = builder_.let_index(plan_.columns.steps == 1 ? "column" : "first_column", start + column_in_tile_);
  }

  void for_each_vector(Span span, const std::function<void(const Point&)>& body) {
    const auto along = [&](bool spans, const char* name, const Tiling& tiling, const Index& first, const auto& inner) {
      if (!spans || tiling.steps == 1) return inner(Index(), first);
      builder_.loop(fmt::format("{}_step", name), tiling.steps, LoopKind::Unrolled, [&](const Index& step) {
        inner(step, builder_.let_index(name, first + step * (tiling.threads * tiling.lanes)));
      });
    };
    along(span.rows, "row", plan_.rows, first_row_, [&](const Index& row_step, const Index& row) {
      along(span.columns, "column", plan_.columns, tile_column_,
            [&](const Index& column_step, const Index& column) { body({row_step, column_step, row, column}); });
    });
  }

  int64_t lanes(Span span) const {
    return span.lanes ? plan_.rows.lanes * (span.columns ? plan_.columns.lanes : 1) : 1;
  }

  void for_each_lane(Span span, Point point, LoopKind kind, const std::function<void(const Point&)>& body) {
    builder_.loop(kLane, lanes(span), kind, [&](const Index& lane) {
      point.lane = lane;
      body(point);
    });
  }

  Index row_at(const Point& point) const { return plan_.rows.lanes > 1 ? point.row + point.lane : point.row; }
  Index column_at(const Point& point) const {
    return plan_.columns.lanes > 1 ? point.column + point.lane : point.column;
  }
  Substitution symbols_at(const Point& point) const {
    return {{Workload::kRow, row_at(point)}, {Workload::kColumn, column_at(point)}};
  }

  Condition is_inside(Span span, const Point& point) const {
    Condition inside;
    if (span.rows) inside &= Condition::always_tested({row_at(point), Number::dynamic(work_.rows)});
    if (span.columns) inside &= Condition::always_tested({column_at(point), Number::dynamic(work_.columns)});
    return inside;
  }

  bool has_partial_vectors() const {
    return work_.rows % plan_.rows.lanes != 0 || work_.columns % plan_.columns.lanes != 0;
  }

  std::vector<bool> lane_variation() const {
    const auto first_lane = [](const char* name, int64_t extent, int64_t lanes) {
      return Index::symbol(name, {0, round_up(extent, lanes) + lanes}, lanes);
    };
    const Substitution anywhere =
        symbols_at({.row = first_lane(Workload::kRow, work_.rows, plan_.rows.lanes),
                    .column = first_lane(Workload::kColumn, work_.columns, plan_.columns.lanes),
                    .lane = Index::counter(kLane, lanes({true, true, true}))});
    std::vector<bool> varies;
    for (const Flow& value : flow_.values) {
      const auto inherits = [&](ValueId source) { return varies[source]; };
      varies.push_back(value.kind == FlowKind::Scan     ? true
                       : value.kind == FlowKind::Reduce ? plan_.rows.lanes > 1
                                                        : value.index.substitute(anywhere).mentions(kLane) ||
                                                              value.when.substitute(anywhere).mentions(kLane) ||
                                                              std::ranges::any_of(value.operands, inherits) ||
                                                              std::ranges::any_of(value.gathered, inherits));
    }
    return varies;
  }

  // ---- fragments

  Span span_of(ValueId id) const {
    return {work_.variations[id].by_row, work_.variations[id].by_column, varies_by_lane_[id]};
  }

  int64_t elements(Span span) const {
    return (span.rows ? plan_.rows.steps : 1) * (span.columns ? plan_.columns.steps : 1) * lanes(span);
  }

  Index slot(Span span, const Point& point) const {
    Index vector = span.rows ? point.row_step : 0;
    if (span.columns) vector = vector * plan_.columns.steps + point.column_step;
    return vector * lanes(span) + (lanes(span) > 1 ? point.lane : 0);
  }

  Emitter emitter_at(const Point& point) {
    return {builder_, graph_, flow_, symbols_at(point), [this, point](Emitter&, ValueId id) -> std::optional<Value> {
              const auto found = fragments_.find(id);
              if (found == fragments_.end()) return std::nullopt;
              return builder_.load(found->second.buffer, slot(found->second.span, point));
            }};
  }

  /// Loads it at every point of its span, or only in the vector at `here`.
  void load_fragment(ValueId id, const Point* here = nullptr) {
    const Span span = span_of(id);
    const Span held = here ? Span{.columns = span.columns, .lanes = span.lanes} : span;
    const BufferId tensor = builder_.tensor(flow_[id].node, false);
    const bool has_gaps = has_partial_vectors() || !flow_[id].when.is_true();
    const BufferId buffer = builder_.local("loaded", flow_[id].dtype, elements(held), has_gaps);
    const auto load_vector = [&](const Point& vector) {
      for_each_lane(span, vector, LoopKind::Vector, [&](const Point& point) {
        builder_.guard(is_inside(span, point), [&] {
          Emitter emitter = emitter_at(point);
          const Index offset = emitter.index_of(id);
          builder_.guard(emitter.condition_of(id),
                         [&] { builder_.add(Store{buffer, slot(held, point), builder_.load(tensor, offset)}); });
        });
      });
    };
    if (here) {
      load_vector(*here);
    } else {
      for_each_vector(span, load_vector);
    }
    fragments_[id] = {buffer, held};
  }

  // ---- sweeps

  static std::vector<ValueId> values_in(const Sinks& sinks) {
    std::vector<ValueId> values;
    for (const auto& entry : sinks.kept) values.push_back(entry.first);
    for (const Write* write : sinks.scattered) values.insert(values.end(), {write->value, write->address});
    for (const auto& entry : sinks.accumulated) values.push_back(entry.first);
    for (const Write* write : sinks.written) values.push_back(write->value);
    return values;
  }

  /// The value to hold for a write. Narrowing is left to the store, which does it two elements at a time.
  ValueId staged_value(const Write& write) const {
    const Flow& value = flow_[write.value];
    const bool narrows = value.kind == FlowKind::Apply && graph_[value.node].kind == NodeKind::Cast &&
                         isNarrowFloat(value.dtype) && flow_[value.operands[0]].dtype == DataType::Float;
    return narrows && !fragments_.contains(write.value) ? value.operands[0] : write.value;
  }

  void compute_vector(const Sinks& sinks, Span span, const Point& vector, bool checks_indices) {
    std::vector<BufferId> staged;
    staged.reserve(sinks.written.size());
    for (const Write* write : sinks.written) {
      staged.push_back(builder_.local("result", flow_[staged_value(*write)].dtype, lanes(span), has_partial_vectors()));
    }
    for_each_lane(span, vector, LoopKind::Unrolled, [&](const Point& point) {
      // Lanes past the end compute on zeros, which harms only index checks and totals.
      const Condition lane_is_inside = has_partial_vectors() ? is_inside(span, point) : Condition();
      builder_.guard(checks_indices ? lane_is_inside : Condition(), [&] {
        Emitter emitter = emitter_at(point);
        for (size_t i = 0; i < staged.size(); ++i) {
          builder_.add(Store{staged[i], point.lane, emitter.value(staged_value(*sinks.written[i]))});
        }
        for (const auto& [id, fragment] : sinks.kept) {
          const Store store{fragment.buffer, slot(fragment.span, point), emitter.value(id)};
          builder_.guard(lane_is_inside, [&] { builder_.add(store); });
        }
        for (const Write* write : sinks.scattered) {
          const Store store{builder_.tensor(write->node, true), emitter.index_of(write->address),
                            emitter.value(write->value)};
          builder_.guard(lane_is_inside, [&] { builder_.add(store); });
        }
        for (const auto& entry : sinks.accumulated) {
          const Value value = emitter.value(entry.first);
          builder_.guard(lane_is_inside, [&] { accumulate(builder_, entry.second, slot(kPerRow, point), value); });
        }
      });
    });
    for (size_t i = 0; const Write* write : sinks.written) {
      const BufferId tensor = builder_.tensor(write->node, true);
      for_each_lane(span, vector, LoopKind::Vector, [&](const Point& point) {
        builder_.guard(has_partial_vectors() ? is_inside(span, point) : Condition(), [&] {
          builder_.add(Store{tensor, write->offset.substitute(symbols_at(point)),
                             convert(builder_.load(staged[i], point.lane), graph_[write->node].dtype)});
        });
      });
      ++i;
    }
  }

  void sweep(const Sinks& sinks, bool over_columns) {
    const Span span{true, over_columns, true};
    const auto is_held = [&](ValueId id) { return fragments_.contains(id); };
    std::vector<ValueId> needed = work_.cone(values_in(sinks), is_held);
    std::erase_if(needed, is_held);
    const bool checks_indices =
        std::ranges::any_of(needed, [&](ValueId id) { return flow_[id].kind == FlowKind::CheckedIndex; });

    // What all rows share comes from the cache, so it need not take up registers ahead of its use.
    std::vector<ValueId> late;
    for (const ValueId id : needed) {
      if (flow_[id].kind != FlowKind::Load) continue;
      const Span own = span_of(id);
      if (own.columns && !own.rows && work_.rows > 1 && !checks_indices) {
        late.push_back(id);
      } else {
        load_fragment(id);
      }
    }
    for_each_vector(span, [&](const Point& vector) {
      builder_.guard(is_inside(span, vector), [&] {
        for (const ValueId id : late) load_fragment(id, &vector);
        compute_vector(sinks, span, vector, checks_indices);
      });
    });
    for (const ValueId id : late) fragments_.erase(id);
  }

  /// Computes, once for each row, what a sweep over elements would otherwise repeat.
  void keep_row_values(const Sinks& per_element) {
    const auto is_per_row = [&](ValueId id) { return span_of(id).rows && !span_of(id).columns; };
    const auto stops = [&](ValueId id) { return is_per_row(id) || fragments_.contains(id); };
    Sinks sinks;
    for (const ValueId id : work_.cone(values_in(per_element), stops)) {
      if (!is_per_row(id) || fragments_.contains(id)) continue;
      sinks.kept.emplace_back(id, Fragment{builder_.local("kept", flow_[id].dtype, elements(kPerRow), true), kPerRow});
    }
    if (!sinks.kept.empty()) sweep(sinks, false);
    fragments_.insert(sinks.kept.begin(), sinks.kept.end());
  }

  void sweep_tile(const Sinks& sinks) {
    if (work_.scan && carried_) {
      const Flow& scan = flow_[*work_.scan];
      const Fragment scanned{builder_.local("scanned", scan.dtype, elements(kPerElement)), kPerElement};
      builder_.fill(scanned.buffer, identity_of(*carried_->combiner, scan.dtype));
      sweep({.kept = {{scan.operands[0], scanned}}}, true);
      scan_tile(builder_, team(), scanned.buffer, plan_.columns.lanes, *carried_);
      fragments_[*work_.scan] = scanned;
    }
    sweep(sinks, true);
  }

  /// Sums each tile apart before adding it to the total, so that long rows lose less to rounding.
  void stream(const Sinks& sinks) {
    const Number step =
        (plan_.spread == Spread::Grid ? Number::dynamic(plan_.parts) : plan_.parts) * plan_.columns.tile();
    builder_.strided_loop("start", first_column_, Number::dynamic(work_.columns), step, [&](const Index& start) {
      const auto outside = fragments_;
      enter_tile(start);
      Sinks in_tile = sinks;
      for (auto& [value, accumulator] : in_tile.accumulated) {
        accumulator = declare_accumulator(builder_, *accumulator.combiner, flow_[value].dtype, elements(kPerRow));
      }
      sweep_tile(in_tile);
      for (size_t i = 0; i < sinks.accumulated.size(); ++i) {
        builder_.loop("slot", elements(kPerRow), LoopKind::Unrolled, [&](const Index& at) {
          accumulate(builder_, sinks.accumulated[i].second, at,
                     builder_.load(in_tile.accumulated[i].second.buffer, at));
        });
      }
      fragments_ = outside;
    });
  }

  void lower_pass(int phase, bool is_last) {
    Sinks sinks;
    std::vector<ValueId> reductions;
    std::vector<Accumulator> totals;
    for (ValueId id = 0; id < flow_.size(); ++id) {
      const Flow& value = flow_[id];
      if (value.kind != FlowKind::Reduce || work_.variations[id].phase != phase + 1) continue;
      reductions.push_back(id);
      totals.push_back(declare_accumulator(builder_, *graph_[value.node].op, value.dtype, elements(kPerRow)));
      sinks.accumulated.emplace_back(value.operands[0], totals.back());
    }
    for (const Write& write : flow_.writes) {
      // An input is overwritten only once no pass will read it again.
      const bool is_due = graph_[write.node].argument >= 0 ? is_last : work_.variations[write.value].phase == phase;
      if (is_due && write.offset.mentions(Workload::kColumn)) sinks.written.push_back(&write);
    }
    keep_row_values(sinks);
    if (work_.scan) {
      const Node& scan = graph_[flow_[*work_.scan].node];
      carried_ = declare_accumulator(builder_, *scan.op, scan.dtype, elements(kPerRow));
    }
    if (plan_.is_resident) {
      sweep_tile(sinks);
    } else {
      stream(sinks);
    }
    all_reduce(builder_, team(), totals);
    for (size_t i = 0; i < totals.size(); ++i) fragments_[reductions[i]] = {totals[i].buffer, kPerRow};
  }

  static constexpr Span kPerRow{.rows = true, .lanes = true};
  static constexpr Span kPerElement{true, true, true};

  const Graph& graph_;
  const Workload& work_;
  const Dataflow& flow_;
  const Plan& plan_;
  Builder builder_;
  std::vector<bool> varies_by_lane_;
  std::map<ValueId, Fragment> fragments_;
  /// A scan's totals over earlier tiles.
  std::optional<Accumulator> carried_;
  Index first_row_;
  Index first_column_;
  Index column_in_tile_;
  Index tile_column_;
  /// Of the threads that end up with a row's totals, the one that writes them.
  Condition is_leader_;
};

}  // namespace

Kernel lower(const Graph& graph, const Workload& work, const Plan& plan) {
  return PlanLowering(graph, work, plan).lower();
}

}  // namespace nvfuser::kir
