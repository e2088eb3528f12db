// A planned kernel makes a pass over its rows for each phase of reductions, and a last one if it writes elements that
// depend on them. Then it writes what there is one of for each row.

#include <algorithm>

#include "graph/op_names.h"
#include "lower/lower.h"
#include "lower/stager.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

/// The work of one pass.
struct Pass {
  Sinks sinks;
  /// There is one for each of `sinks.accumulated` that is a reduction of the row. Those come first.
  std::vector<ValueId> reductions;
  std::vector<std::pair<const OnlineSoftmax*, Accumulator>> softmaxes;
  /// Each comes with the ShiftedSums among `sinks.accumulated` that finds it.
  std::vector<std::pair<const Moments*, BufferId>> moments;
  /// A scan carries this accumulator over from earlier tiles.
  std::optional<Accumulator> carried;
};

class PlanLowering {
 public:
  PlanLowering(const Graph& graph, const Plan& plan)
      : graph_(graph),
        work_(plan.work),
        flow_(plan.work.flow),
        plan_(plan),
        builder_(graph),
        tile_(builder_, plan),
        sweeper_(builder_, graph, plan.work, tile_) {}

  Kernel lower() && {
    const std::vector<std::vector<ValueId>> passes = work_.passes();
    if (plan_.early_blocks) {
      tile_.at_early_tile([&] { sweeper_.prefetch(std::nullopt); });
      builder_.end_early_part();
    }
    for (ValueId id = 0; id < flow_.size(); ++id) {
      if (flow_[id].kind == FlowKind::Partial) partial_sums_.emplace(id, accumulator_for(id, kPerColumn));
    }
    if (plan_.stages > 0) stager_.emplace(builder_, tile_);
    tile_.for_each_row_tile([&] {
      if (plan_.prefetches) sweeper_.prefetch(tile_.iteration().stride);
      for (size_t phase = 0; phase < passes.size(); ++phase) {
        sweeper_.keep_row_values(passes[phase]);
        lower_pass(static_cast<int>(phase), std::span(passes).subspan(phase));
      }
      write_row_values();
    });
    write_partial_sums();
    const char* kind = work_.is_pointwise   ? "pointwise"
                       : work_.scan         ? "scan"
                       : passes.size() == 1 ? "reduction"
                                            : "normalization";
    std::vector<NodeId> nodes;
    for (const Flow& value : flow_.values) {
      if (value.kind != FlowKind::Load) nodes.push_back(value.node);
    }
    for (const auto& entry : work_.tables) nodes.push_back(entry.second.cat);
    return std::move(builder_).finish(kernel_name(kind, graph_, std::move(nodes)), tile_.launch());
  }

 private:
  Accumulator accumulator_for(ValueId id, Span span) {
    return declare_accumulator(builder_, *graph_[flow_[id].node].reduction().op, flow_[id].dtype, tile_.elements(span));
  }

  Accumulator record_for(ValueId id, const char* record, int64_t fields) {
    const std::string type = fmt::format("{}<{}>", record, typeInfo(flow_[id].dtype).cuda_name);
    return declare_record(builder_, type, fields, flow_[id].dtype, tile_.elements(kPerRow));
  }

  void for_each_row_slot(const std::function<void(const Index&)>& body) {
    builder_.loop("slot", tile_.elements(kPerRow), LoopKind::Unrolled, body);
  }

  /// A new fragment for each row, from `text` applied to the elements of `sources`.
  Fragment per_row(std::string_view stem, DataType dtype, const std::string& text,
                   const std::vector<BufferId>& sources) {
    const BufferId buffer = builder_.local(stem, dtype, tile_.elements(kPerRow));
    assign(buffer, text, sources);
    return {buffer, kPerRow};
  }

  void assign(BufferId buffer, const std::string& text, const std::vector<BufferId>& sources) {
    const DataType dtype = builder_.buffer(buffer).dtype;
    for_each_row_slot(
        [&](const Index& slot) { builder_.add(Store{buffer, slot, call(text, dtype, at_slot(sources, slot))}); });
  }

  std::vector<Value> at_slot(const std::vector<BufferId>& buffers, const Index& slot) const {
    std::vector<Value> values;
    values.reserve(buffers.size());
    for (const BufferId buffer : buffers) values.push_back(builder_.load(buffer, slot));
    return values;
  }

  Pass begin_pass(int phase, bool is_last) {
    Pass pass;
    for (const OnlineSoftmax& softmax : work_.softmaxes) {
      if (work_.variations[softmax.maximum].phase == phase + 1)
        pass.softmaxes.emplace_back(&softmax, record_for(softmax.maximum, "ExponentialSum", OnlineSoftmax::kFields));
    }
    for (ValueId id = 0; id < flow_.size(); ++id) {
      if (flow_[id].kind != FlowKind::Reduce || work_.variations[id].phase != phase + 1 || work_.is_online(id))
        continue;
      pass.reductions.push_back(id);
      pass.sinks.accumulated.push_back({flow_[id].operands[0], accumulator_for(id, kPerRow)});
    }
    for (const Moments& moments : work_.moments) {
      if (work_.variations[moments.of].phase != phase) continue;
      pass.sinks.accumulated.push_back({moments.of, record_for(moments.of, "ShiftedSums", 7), kPerRow, true});
      pass.moments.emplace_back(&moments, pass.sinks.accumulated.back().accumulator.buffer);
    }
    for (const auto& [id, partial_sum] : partial_sums_) {
      if (work_.variations[id].phase == phase)
        pass.sinks.accumulated.push_back({flow_[id].operands[0], partial_sum, kPerColumn});
    }
    for (const Write& write : flow_.writes) {
      // An input is overwritten only once no pass will read it again.
      const bool is_due = graph_[write.node].argument >= 0 ? is_last : std::cmp_equal(work_.phase_of(write), phase);
      if (is_due && work_.is_per_element(write)) pass.sinks.written.push_back(&write);
    }
    if (work_.scan) pass.carried = accumulator_for(*work_.scan, kPerRow);
    return pass;
  }

  void scan(ValueId id, const Accumulator& carried) {
    const Fragment scanned{accumulator_for(id, kPerElement).buffer, kPerElement};
    sweeper_.sweep({.kept = {{flow_[id].operands[0], scanned}}}, kPerElement);
    scan_tile(builder_, row_group(work_, plan_), scanned.buffer, plan_.columns.vector_width, carried);
    sweeper_.fragments[id] = scanned;
  }

  /// Makes both reductions over the thread's own elements, the sum about their own maximum, and merges the result.
  void fold_into(const Accumulator& state, const OnlineSoftmax& softmax) {
    const DataType dtype = flow_[softmax.maximum].dtype;
    const Accumulator maximum = accumulator_for(softmax.maximum, kPerRow);
    sweeper_.sweep({.accumulated = {{flow_[softmax.maximum].operands[0], maximum}}}, kPerElement);
    const Accumulator sum = accumulator_for(softmax.sum, kPerRow);
    sweeper_.fragments[softmax.maximum] = per_row("centre", dtype, "finite_peak({0})", {maximum.buffer});
    sweeper_.sweep({.accumulated = {{softmax.term, sum}}}, kPerElement);
    sweeper_.fragments.erase(softmax.maximum);
    for_each_row_slot([&](const Index& slot) {
      accumulate(builder_, state, slot, call("{{{0}, {1}}}", dtype, at_slot({maximum.buffer, sum.buffer}, slot)));
    });
  }

  /// Moves the sums' pivots to the means so far, after every few tiles.
  void settle_moments(const Pass& pass) {
    const int64_t tiles = plan_.tiles_between_pivots();
    builder_.guard(Condition::always_tested({tile_.iteration().number % tiles, tiles - 1, false}), [&] {
      for (const auto& entry : pass.moments) assign(entry.second, "{0}.settled()", {entry.second});
    });
  }

  void sweep_tile(const Pass& pass) {
    if (work_.scan && pass.carried) scan(*work_.scan, *pass.carried);
    for (const auto& [softmax, state] : pass.softmaxes) fold_into(state, *softmax);
    // Each tile of a long row is summed apart, which loses less to rounding.
    Sinks sinks = pass.sinks;
    const size_t apart = plan_.is_persistent ? 0 : pass.reductions.size();
    for (size_t i = 0; i < apart; ++i) sinks.accumulated[i].accumulator = accumulator_for(pass.reductions[i], kPerRow);
    if (!sinks.values().empty()) sweeper_.sweep(sinks, kPerElement);
    for (size_t i = 0; i < apart; ++i) {
      for_each_row_slot([&](const Index& slot) {
        accumulate(builder_, pass.sinks.accumulated[i].accumulator, slot,
                   builder_.load(sinks.accumulated[i].accumulator.buffer, slot));
      });
    }
    if (!plan_.is_persistent && !pass.moments.empty()) settle_moments(pass);
  }

  /// Going back the way it came, a pass starts on what is still in the cache.
  static bool goes_backwards(int phase) { return phase % 2 == 1; }

  void start_staging(int phase) {
    tile_.at_first_column_tile(goes_backwards(phase), [&] { stager_->start(tile_.iteration()); });
  }

  void sweep_row(const Pass& pass, int phase, std::span<const ValueId> targets) {
    const std::vector<ValueId> loads = work_.element_loads(targets);
    if (stager_ && phase == 0) start_staging(phase);
    tile_.for_each_column_tile(goes_backwards(phase), [&] {
      const auto outside = sweeper_.fragments;
      if (stager_) stager_->take(tile_.iteration(), phase == 0, sweeper_);
      for (const auto& [id, load] : work_.read_back) {
        if (std::ranges::count(loads, load) != 0) sweeper_.load_in_place_of(id, load);
      }
      sweep_tile(pass);
      if (!plan_.is_persistent) sweeper_.fragments = outside;
    });
  }

  /// `remaining` starts with this pass's targets.
  void lower_pass(int phase, std::span<const std::vector<ValueId>> remaining) {
    Pass pass = begin_pass(phase, remaining.size() == 1);
    if (plan_.keeps_values) {
      for (const ValueId id : plan_.kept[phase]) {
        pass.sinks.kept.emplace_back(id, Fragment{builder_.local("kept", flow_[id].dtype, tile_.elements(kPerElement),
                                                                 tile_.has_partial_vectors()),
                                                  kPerElement});
      }
    }
    std::vector<Accumulator> accumulators;
    for (size_t i = 0; i < pass.reductions.size(); ++i) accumulators.push_back(pass.sinks.accumulated[i].accumulator);
    for (const auto& entry : pass.softmaxes) accumulators.push_back(entry.second);
    for (const auto& entry : pass.moments)
      accumulators.push_back(record_for(entry.first->of, "Moments", Moments::kFields));
    const std::span<const Accumulator> moments = std::span(accumulators).last(pass.moments.size());

    const auto sweep = [&] {
      sweep_row(pass, phase, remaining[0]);
      for (size_t i = 0; i < moments.size(); ++i) assign(moments[i].buffer, "{0}.moments()", {pass.moments[i].second});
    };
    if (plan_.split == Split::Grid && !accumulators.empty()) {
      // The next pass's first tiles are on their way while its launch combines the partial results.
      const auto start_next = [&] {
        if (remaining.size() > 1 && stager_)
          builder_.guard(remaining.size() > 2 ? tile_.is_launch(phase + 1) : Condition(),
                         [&] { start_staging(phase + 1); });
      };
      reduce_across_launches(builder_, row_group(work_, plan_), accumulators, tile_.place(), tile_.is_launch(phase),
                             sweep, start_next);
    } else {
      sweep();
      all_reduce(builder_, row_group(work_, plan_), accumulators,
                 work_.row_blocks ? tile_.iteration().number : Index());
    }
    hold_results(pass, moments);
  }

  /// Lets later passes use what this one has reduced and kept.
  void hold_results(const Pass& pass, std::span<const Accumulator> moments) {
    sweeper_.fragments.insert(pass.sinks.kept.begin(), pass.sinks.kept.end());
    for (size_t i = 0; const ValueId id : pass.reductions) {
      const BufferId buffer = pass.sinks.accumulated[i++].accumulator.buffer;
      sweeper_.fragments[id] = {graph_[flow_[id].node].is_mean() ? means_of(builder_, buffer, work_.columns) : buffer,
                                kPerRow};
    }
    const auto hold = [&](std::optional<ValueId> id, const char* member, const Accumulator& state) {
      if (id) sweeper_.fragments[*id] = per_row("acc", flow_[*id].dtype, member, {state.buffer});
    };
    for (const auto& [softmax, state] : pass.softmaxes) {
      hold(softmax->maximum, "{0}.peak", state);
      hold(softmax->sum, "{0}.total()", state);
    }
    for (size_t i = 0; i < moments.size(); ++i) {
      hold(pass.moments[i].first->mean, "{0}.mean", moments[i]);
      hold(pass.moments[i].first->squares, "{0}.squares", moments[i]);
    }
  }

  void write_row_values() {
    Sinks sinks;
    for (const Write& write : flow_.writes) {
      if (!work_.is_per_element(write) && flow_[write.value].kind != FlowKind::Partial) sinks.written.push_back(&write);
    }
    if (!sinks.written.empty()) builder_.guard(tile_.leads_row(), [&] { sweeper_.sweep(sinks, kPerRow); });
  }

  void write_partial_sums() {
    if (partial_sums_.empty()) return;
    sweeper_.fragments.clear();
    Sinks sinks;
    std::vector<Accumulator> accumulators;
    for (const auto& [id, partial_sum] : partial_sums_) {
      accumulators.push_back(partial_sum);
      sweeper_.fragments[id] = {partial_sum.buffer, kPerColumn};
      sinks.written.push_back(&*std::ranges::find(flow_.writes, id, &Write::value));
    }
    all_reduce(builder_, column_group(work_, plan_), accumulators);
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
  std::map<ValueId, Accumulator> partial_sums_;
};

}  // namespace

Kernel lower_without_grid(const Graph& graph, const Plan& plan) { return PlanLowering(graph, plan).lower(); }

Kernel lower(const Graph& graph, const Plan& plan) {
  Kernel kernel = lower_without_grid(graph, plan);
  std::ranges::copy(grid_of(plan.work, plan), kernel.launch.grid.begin());
  return kernel;
}

}  // namespace nvfuser::kir
