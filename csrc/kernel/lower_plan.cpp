// A planned kernel makes a pass over its rows for each round of reductions, and a last one if it writes elements
// that depend on them. Then it writes what there is one of for each row.

#include <algorithm>

#include "ir/require.h"
#include "kernel/lower.h"
#include "kernel/stager.h"
#include "passes/op_names.h"

namespace nvfuser::kir {
namespace {

/// The work of one pass.
struct Pass {
  Sinks sinks;
  /// For each of `sinks.accumulated` that is a reduction of the row, which come first.
  std::vector<ValueId> reductions;
  std::vector<std::pair<const OnlinePair*, Accumulator>> pairs;
  /// A scan's totals over earlier tiles.
  std::optional<Accumulator> carried;
};

class PlanLowering {
 public:
  PlanLowering(const Graph& graph, const Workload& work, const Plan& plan)
      : graph_(graph),
        work_(work),
        flow_(work.flow),
        plan_(plan),
        builder_(graph),
        tile_(builder_, work, plan),
        sweeper_(builder_, graph, work, tile_) {}

  Kernel lower() && {
    const std::vector<std::vector<ValueId>> passes = work_.passes();
    for (ValueId id = 0; id < flow_.size(); ++id) {
      if (flow_[id].kind == FlowKind::Partial) column_totals_.emplace(id, accumulator_for(id, kPerColumn));
    }
    if (plan_.staging) stager_.emplace(builder_, work_, tile_, *plan_.staging);
    tile_.for_each_row_tile([&] {
      if (plan_.prefetches) prefetch_next_rows(passes);
      for (size_t phase = 0; phase < passes.size(); ++phase) {
        sweeper_.keep_row_values(passes[phase]);
        lower_pass(static_cast<int>(phase), std::span(passes).subspan(phase));
      }
      write_row_values();
    });
    write_column_totals();
    const char* kind = work_.is_pointwise   ? "pointwise"
                       : work_.scan         ? "scan"
                       : passes.size() == 1 ? "reduction"
                                            : "normalization";
    std::vector<NodeId> nodes;
    for (const Flow& value : flow_.values) {
      if (value.kind != FlowKind::Load) nodes.push_back(value.node);
    }
    return std::move(builder_).finish(kernel_name(kind, graph_, std::move(nodes)), tile_.launch());
  }

 private:
  Accumulator accumulator_for(ValueId id, Span span) {
    return declare_accumulator(builder_, *graph_[flow_[id].node].op, flow_[id].dtype, tile_.elements(span));
  }

  void for_each_row_slot(const std::function<void(const Index&)>& body) {
    builder_.loop("slot", tile_.elements(kPerRow), LoopKind::Unrolled, body);
  }

  /// A new fragment for each row, from `text` applied to the elements of `sources`.
  Fragment per_row(std::string_view stem, DataType dtype, const std::string& text,
                   const std::vector<BufferId>& sources) {
    const BufferId buffer = builder_.local(stem, dtype, tile_.elements(kPerRow));
    for_each_row_slot(
        [&](const Index& slot) { builder_.add(Store{buffer, slot, call(text, dtype, at_slot(sources, slot))}); });
    return {buffer, kPerRow};
  }

  std::vector<Value> at_slot(const std::vector<BufferId>& buffers, const Index& slot) const {
    std::vector<Value> values;
    values.reserve(buffers.size());
    for (const BufferId buffer : buffers) values.push_back(builder_.load(buffer, slot));
    return values;
  }

  void prefetch_next_rows(const std::vector<std::vector<ValueId>>& passes) {
    std::vector<ValueId> targets;
    for (const std::vector<ValueId>& pass : passes) targets.insert(targets.end(), pass.begin(), pass.end());
    sweeper_.prefetch(targets, tile_.trip().stride);
  }

  Pass begin_pass(int phase, bool is_last) {
    Pass pass;
    for (const OnlinePair& pair : work_.pairs) {
      if (work_.variations[pair.first].phase != phase + 1) continue;
      const char* record = pair.is_softmax ? "ExponentialSum" : "Moments";
      pass.pairs.emplace_back(&pair, declare_record(builder_, record, pair.is_softmax ? 2 : 3, flow_[pair.first].dtype,
                                                    tile_.elements(kPerRow)));
    }
    for (ValueId id = 0; id < flow_.size(); ++id) {
      if (flow_[id].kind != FlowKind::Reduce || work_.variations[id].phase != phase + 1 || work_.is_paired(id))
        continue;
      pass.reductions.push_back(id);
      pass.sinks.accumulated.push_back({flow_[id].operands[0], accumulator_for(id, kPerRow)});
    }
    for (const auto& [id, total] : column_totals_) {
      if (work_.variations[id].phase == phase)
        pass.sinks.accumulated.push_back({flow_[id].operands[0], total, kPerColumn});
    }
    for (const Write& write : flow_.writes) {
      // An input is overwritten only once no pass will read it again.
      const bool is_due = graph_[write.node].argument >= 0 ? is_last : work_.variations[write.value].phase == phase;
      if (is_due && work_.is_per_element(write)) pass.sinks.written.push_back(&write);
    }
    if (work_.scan) pass.carried = accumulator_for(*work_.scan, kPerRow);
    return pass;
  }

  void scan(ValueId id, const Accumulator& carried) {
    const Fragment scanned{accumulator_for(id, kPerElement).buffer, kPerElement};
    sweeper_.sweep({.kept = {{flow_[id].operands[0], scanned}}}, kPerElement);
    scan_tile(builder_, tile_.row_team(), scanned.buffer, plan_.columns.lanes, carried);
    sweeper_.fragments[id] = scanned;
  }

  /// Makes both reductions over the thread's own elements, the second about their own centre, and merges the result.
  void fold_into(const Accumulator& state, const OnlinePair& pair) {
    const DataType dtype = flow_[pair.first].dtype;
    Sinks first{.accumulated = {{flow_[pair.first].operands[0], accumulator_for(pair.first, kPerRow)}}};
    if (!pair.is_softmax) first.accumulated.push_back({-1, accumulator_for(pair.second, kPerRow)});
    sweeper_.sweep(first, kPerElement);
    std::vector<BufferId> fields;
    for (const Sinks::Total& total : first.accumulated) fields.push_back(total.accumulator.buffer);

    const Sinks second{.accumulated = {{pair.term, accumulator_for(pair.second, kPerRow)}}};
    sweeper_.fragments[pair.centre] =
        per_row("centre", dtype, pair.is_softmax ? "finite_peak({0})" : "mean_of({0}, {1})", fields);
    sweeper_.sweep(second, kPerElement);
    sweeper_.fragments.erase(pair.centre);
    fields.push_back(second.accumulated[0].accumulator.buffer);
    for_each_row_slot([&](const Index& slot) {
      accumulate(builder_, state, slot,
                 call(pair.is_softmax ? "{{{0}, {1}}}" : "{{{0}, {1}, {2}}}", dtype, at_slot(fields, slot)));
    });
  }

  void sweep_tile(const Pass& pass) {
    if (work_.scan && pass.carried) scan(*work_.scan, *pass.carried);
    for (const auto& [pair, state] : pass.pairs) fold_into(state, *pair);
    // Each tile of a long row is summed apart, which loses less to rounding.
    Sinks sinks = pass.sinks;
    const size_t apart = plan_.is_resident ? 0 : pass.reductions.size();
    for (size_t i = 0; i < apart; ++i) sinks.accumulated[i].accumulator = accumulator_for(pass.reductions[i], kPerRow);
    if (!sinks.values().empty()) sweeper_.sweep(sinks, kPerElement);
    for (size_t i = 0; i < apart; ++i) {
      for_each_row_slot([&](const Index& slot) {
        accumulate(builder_, pass.sinks.accumulated[i].accumulator, slot,
                   builder_.load(sinks.accumulated[i].accumulator.buffer, slot));
      });
    }
  }

  /// `remaining` starts with this pass's targets.
  void lower_pass(int phase, std::span<const std::vector<ValueId>> remaining) {
    const bool is_last = remaining.size() == 1;
    Pass pass = begin_pass(phase, is_last);
    if (plan_.is_resident && pass.pairs.empty()) {
      const auto is_held = [&](ValueId id) { return sweeper_.fragments.contains(id); };
      for (const ValueId id : worth_keeping(graph_, work_, remaining, is_held)) {
        pass.sinks.kept.emplace_back(id, Fragment{builder_.local("kept", flow_[id].dtype, tile_.elements(kPerElement),
                                                                 tile_.has_partial_vectors()),
                                                  kPerElement});
      }
    }
    const std::vector<ValueId> loads = work_.element_loads(remaining[0]);
    // Going back the way it came, a pass starts on what is still in the cache.
    tile_.for_each_column_tile(phase % 2 == 1, [&] {
      const auto outside = sweeper_.fragments;
      if (stager_) stager_->take(tile_.trip(), phase == 0, sweeper_);
      for (const auto& [id, load] : work_.read_back) {
        if (std::ranges::count(loads, load) != 0) sweeper_.load_in_place_of(id, load);
      }
      sweep_tile(pass);
      if (!plan_.is_resident) sweeper_.fragments = outside;
    });
    sweeper_.fragments.insert(pass.sinks.kept.begin(), pass.sinks.kept.end());
    std::vector<Accumulator> totals;
    for (size_t i = 0; i < pass.reductions.size(); ++i) {
      sweeper_.fragments[pass.reductions[i]] = {totals.emplace_back(pass.sinks.accumulated[i].accumulator).buffer,
                                                kPerRow};
    }
    for (const auto& entry : pass.pairs) totals.push_back(entry.second);
    Team team = tile_.row_team();
    if (is_last) team.is_finished = Condition::at_least(tile_.part(), 1);
    all_reduce(builder_, team, totals);
    for (const auto& [pair, state] : pass.pairs) {
      const DataType dtype = flow_[pair->first].dtype;
      sweeper_.fragments[pair->first] = per_row("total", dtype, "{0}.first()", {state.buffer});
      sweeper_.fragments[pair->second] = per_row("total", dtype, "{0}.second()", {state.buffer});
    }
  }

  void write_row_values() {
    Sinks sinks;
    for (const Write& write : flow_.writes) {
      if (!write.offset.mentions(Workload::kColumn)) sinks.written.push_back(&write);
    }
    if (!sinks.written.empty()) builder_.guard(tile_.leads_row(), [&] { sweeper_.sweep(sinks, kPerRow); });
  }

  void write_column_totals() {
    if (column_totals_.empty()) return;
    sweeper_.fragments.clear();
    Sinks sinks;
    std::vector<Accumulator> totals;
    for (const auto& [id, total] : column_totals_) {
      totals.push_back(total);
      sweeper_.fragments[id] = {total.buffer, kPerColumn};
      sinks.written.push_back(&*std::ranges::find(flow_.writes, id, &Write::value));
    }
    all_reduce(builder_, tile_.column_team(), totals);
    builder_.guard(tile_.leads_column(), [&] { sweeper_.sweep(sinks, kPerColumn); });
  }

  const Graph& graph_;
  const Workload& work_;
  const Dataflow& flow_;
  const Plan& plan_;
  Builder builder_;
  Tile tile_;
  Sweeper sweeper_;
  std::optional<Stager> stager_;
  std::map<ValueId, Accumulator> column_totals_;
};

}  // namespace

Kernel lower(const Graph& graph, const Workload& work, const Plan& plan) {
  return PlanLowering(graph, work, plan).lower();
}

}  // namespace nvfuser::kir
