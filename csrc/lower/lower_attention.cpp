// Each thread of an attention kernel sweeps its own keys. The totals are then merged in a fixed order: within a warp,
// within the block, and among the head's blocks. A thread that ends with an element does the pointwise work on it.

#include "graph/op_names.h"
#include "lower/all_reduce.h"
#include "lower/attention_scores.h"
#include "lower/key_sweeps.h"
#include "lower/lower.h"

namespace nvfuser::kir {
namespace {

constexpr DataType kFloat = DataType::Float;

class AttentionLowering {
 public:
  AttentionLowering(const Graph& graph, const AttentionPlan& plan)
      : graph_(graph),
        plan_(plan),
        work_(plan.work),
        record_(fmt::format("Attended<{}>", work_.exp->approximates != nullptr)),
        builder_(graph),
        tile_(builder_, graph, plan) {}

  Kernel lower() && {
    const bool has_two_launches = plan_.split == Split::Grid;
    const Condition is_first = has_two_launches ? Condition::below(Index::counter(kLaunchSymbol, 2), 1) : Condition();
    if (plan_.prefetches.value_or(false)) builder_.guard(is_first, [&] { tile_.prefetch(); });
    builder_.end_early_part();
    results_ = declare_record(builder_, record_, AttentionPlan::kFields, kFloat, plan_.results_per_holder()).buffer;
    has_two_launches ? attend_over_two_launches(is_first) : attend_in_block();
    if (plan_.split == Split::Cluster) {
      const BufferId inbox = builder_.scratch("dsmem", DataType::Int32, plan_.cluster_exchange_words(), Space::Cluster);
      run(fmt::format("merge_in_cluster<{}, {}>", plan_.holders(), plan_.blocks),
          {builder_.whole(results_, true), builder_.whole(inbox, true)});
    }
    write_results();
    return std::move(builder_).finish(name(), tile_.launch());
  }

 private:
  void run(const std::string& function, std::vector<Value> operands) {
    std::string text = function + '(';
    for (size_t i = 0; i < operands.size(); ++i) text += fmt::format("{}{{{}}}", i ? ", " : "", i);
    builder_.add(Evaluate{call(text + ')', DataType::Null, std::move(operands))});
  }

  void attend_in_block() {
    const auto sweep = plan_.is_on_tensor_cores() ? sweep_keys_on_tensor_cores : sweep_keys_by_lanes;
    const AttentionTotals totals = sweep(builder_, plan_, tile_);
    const std::string tile =
        fmt::format("AttentionTile<{}, {}, {}, {}, {}, {}, {}>", record_, plan_.queries, plan_.lanes,
                    plan_.columns.unroll, plan_.columns.vector_width, plan_.warps(), plan_.holders());
    const BufferId shared = builder_.scratch("partials", kFloat, plan_.warp_exchange_words(), Space::Block);
    run(tile + (plan_.is_on_tensor_cores() ? "::publish_fragments" : "::publish_warp"),
        {builder_.whole(totals.peaks, false), builder_.whole(totals.sums, false), builder_.whole(totals.values, false),
         builder_.whole(shared, true)});
    run(tile + "::collect_warps", {builder_.whole(results_, true), builder_.whole(shared, false)});
  }

  void attend_over_two_launches(const Condition& is_first) {
    const int64_t records = tile_.launch().grid[0] * plan_.blocks * plan_.results_per_holder() * plan_.holders();
    const BufferId partials = builder_.scratch("partials", kFloat, records, Space::Grid);
    builder_.buffer(partials).record = record_;
    builder_.buffer(partials).fields = AttentionPlan::kFields;
    const Value blocks = index_value(Number::dynamic(plan_.blocks));
    builder_.guard(is_first, [&] {
      attend_in_block();
      run(fmt::format("leave_for_next_launch<{}>", plan_.holders()),
          {builder_.whole(results_, false), builder_.whole(partials, true), blocks});
      builder_.add(Return{});
    });
    run(fmt::format("merge_from_last_launch<{}>", plan_.holders()),
        {builder_.whole(results_, true), builder_.whole(partials, false), blocks});
  }

  /// The formula's reductions. Its sums are about its own centre, and ours about the peak.
  std::optional<Value> reduction(Emitter& emitter, ValueId id, const Value& result) {
    if (!work_.is_reduction(id)) return std::nullopt;
    Value peak = call("{0}.peak", kFloat, {result});
    if (id == work_.maximum) return peak;
    const Value gap = builder_.let("gap", call("{0} - {1}", kFloat, {peak, emitter.value(work_.centre)}));
    const Value sum = builder_.let("sum", call(id == work_.total ? "{0}.sum * {1}" : "{0}.value * {1}", kFloat,
                                               {result, apply(*work_.exp, kFloat, {gap})}));
    return id == work_.total ? sum : with_factors(builder_, emitter, sum, work_.final_factors);
  }

  void write_results() {
    const bool is_shared_out = plan_.split == Split::Cluster;
    const int64_t writers = plan_.holders() / (is_shared_out ? plan_.blocks : 1);
    const Index first = tile_.thread() + (is_shared_out ? tile_.part() * writers : Index());
    builder_.loop("slot", plan_.results_per_holder(), LoopKind::Unrolled, [&](const Index& slot) {
      const Index result = builder_.let_index("result", first + slot * plan_.holders());
      const Index query = builder_.let_index("query", tile_.first_query() + result / plan_.columns.tile());
      const Index column = builder_.let_index("column", result % plan_.columns.tile());
      const Condition is_inside = Condition::below(tile_.thread(), writers) &
                                  Condition::below(result, plan_.results()) &
                                  Condition::below(query, Number::dynamic(work_.queries)) &
                                  Condition::below(column, Number::dynamic(work_.value_stream.width));
      const Substitution point{{AttentionWorkload::kQuery, query}, {AttentionWorkload::kColumn, column}};
      builder_.guard(is_inside, [&] {
        const Write& write = work_.flow.writes[0];
        const auto held = [&](Emitter& emitter, ValueId id) {
          return reduction(emitter, id, builder_.load(results_, slot));
        };
        const Value value = tile_.emitter_at(point, held).value(write.value);
        builder_.add(Store{builder_.tensor(write.node, true), tile_.result_offset(point), value});
      });
    });
  }

  /// It names the ops that change the scores, since all attention has the rest.
  std::string name() const {
    const std::vector<bool> from_dot = derived_from(work_.flow, [&](ValueId id) { return id == work_.dot; });
    std::vector<NodeId> nodes;
    for (ValueId id = 0; id <= work_.score; ++id) {
      if (from_dot[id] && id != work_.dot) nodes.push_back(work_.flow[id].node);
    }
    return nodes.empty() ? "nvfuser_attention" : kernel_name("attention", graph_, std::move(nodes));
  }

  const Graph& graph_;
  const AttentionPlan& plan_;
  const AttentionWorkload& work_;
  std::string record_;
  Builder builder_;
  AttentionTile tile_;
  BufferId results_ = -1;
};

}  // namespace

Kernel lower(const Graph& graph, const AttentionPlan& plan) { return AttentionLowering(graph, plan).lower(); }

}  // namespace nvfuser::kir
