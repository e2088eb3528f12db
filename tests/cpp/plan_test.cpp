#include "plan/plan.h"

#include "fusion_fixture.h"
#include "graph/rewrites.h"
#include "graph/verify.h"
#include "harness.h"
#include "plan/propose.h"

namespace nvfuser::testing {
namespace {

Graph graph_of(const FusionFixture& f) { return choose_layouts(simplify(bind_arguments(f.fusion, f.arguments).graph)); }

int64_t kernels_of(const FusionFixture& f) { return std::ssize(partition(graph_of(f)).segments); }

TensorView* softmax(TensorView* x, int64_t axis) {
  TensorView* raised = exp(sub(x, max(x, {axis}, true)));
  return div(raised, sum(raised, {axis}, true));
}

TensorView* pointwise(TensorView* x) { return exp(x); }
TensorView* row_sums(TensorView* x) { return sum(x, {1}); }
TensorView* column_sums(TensorView* x) { return sum(x, {0}); }
TensorView* row_softmax(TensorView* x) { return softmax(x, 1); }

struct Planned {
  Workload work;
  Plan plan;
};

Planned planned(TensorView* (*define)(TensorView*), const Shape& sizes, const Target& target = Target::named("sm_90")) {
  FusionFixture f;
  f.fusion.addOutput(define(f.input(sizes)));
  const Graph graph = graph_of(f);
  const Partition parts = partition(graph);
  CHECK(parts.segments.size() == 1);
  const Workload work = flatten(graph, parts, parts.segments[0]);
  return {work, make_plan(graph, work, propose(graph, work, target))};
}

TEST(binding_gives_the_graph_that_the_manual_shows) {
  FusionFixture f;
  TensorView* x = f.input({4096, 1000});
  f.fusion.addOutput(sub(x, max(x, {1}, true)));
  CHECK_EQ(bind_arguments(f.fusion, f.arguments).graph.to_string(), R"(%0: Float[4096, 1000] = input(0)
%1: Float[4096] = reduce(%0, max, [1])
%2: Float[4096, 1] = view(%1[d0])
%3: Float[4096, 1000] = view(%2[d0, 0])
%4: Float[4096, 1000] = sub(%0, %3)
)");
}

TEST(reductions_along_one_axis_share_a_kernel_and_store_only_outputs) {
  FusionFixture f;
  f.fusion.addOutput(softmax(softmax(f.input({512, 1024}), 1), 1));
  const Partition parts = partition(graph_of(f));
  CHECK(parts.segments.size() == 1);
  CHECK_EQ(std::count(parts.is_stored.begin(), parts.is_stored.end(), true), 1);
}

TEST(outputs_that_read_one_input_share_a_kernel) {
  FusionFixture f;
  TensorView* x = f.input({512, 1024});
  f.fusion.addOutput(exp(x));
  f.fusion.addOutput(sum(x, {1}));
  CHECK_EQ(kernels_of(f), 1);
}

TEST(a_reduction_across_the_results_of_another_needs_a_second_kernel) {
  FusionFixture f;
  f.fusion.addOutput(softmax(softmax(f.input({512, 1024}), 1), 0));
  CHECK_EQ(kernels_of(f), 2);
}

TEST(segment_set_ends_a_kernel) {
  FusionFixture f;
  f.fusion.addOutput(neg(segment_set(exp(f.input({1024})))));
  CHECK_EQ(kernels_of(f), 2);
}

TEST(pointwise_work_is_one_run_of_whole_vectors) {
  const auto [work, plan] = planned(pointwise, {333, 1001});
  CHECK(work.rows == 333 * 1001 && work.columns == 1);
  CHECK_EQ(plan.rows.vector_width, 4);
}

TEST(memory_order_decides_which_axis_gets_the_vectors) {
  const Plan along = planned(row_sums, {4096, 4096}).plan;
  CHECK(along.rows.vector_width == 1 && along.columns.vector_width == 4);
  const Plan across = planned(column_sums, {4096, 4096}).plan;
  CHECK(across.rows.vector_width == 4 && across.columns.vector_width == 1);
}

TEST(a_row_stays_in_a_block_then_a_cluster_then_is_streamed) {
  const auto [work, plan] = planned(row_softmax, {4096, 4096});
  CHECK(work.passes().size() == 3);
  CHECK(plan.is_persistent && plan.split == Split::Block);
  const Plan longer = planned(row_softmax, {4096, 65536}).plan;
  CHECK(longer.is_persistent && longer.split == Split::Cluster);
  const Plan in_shared = planned(row_softmax, {4096, 172032}).plan;
  CHECK(!in_shared.is_persistent && in_shared.split == Split::Cluster);
  CHECK(!planned(row_softmax, {4096, 1 << 24}).plan.is_persistent);
}

TEST(one_long_row_is_spread_over_the_grid) { CHECK(planned(row_sums, {1, 1 << 26}).plan.split == Split::Grid); }

TEST(the_verifiers_catch_a_broken_graph_and_a_broken_plan) {
  FusionFixture f;
  f.fusion.addOutput(row_softmax(f.input({64, 1000})));
  Graph graph = graph_of(f);
  verify(graph);
  graph.nodes.back().shape = {64, 999};
  CHECK(throws_internal_error([&] { verify(graph); }));

  Plan plan = planned(row_softmax, {4096, 4096}).plan;
  --plan.columns.unroll;
  CHECK(fault_in(plan, Target::usual()).value_or("").ends_with("cover a whole row between them"));
}

TEST(every_plan_fits_its_target) {
  Target small = Target::named("sm_90");
  small.sm_count = 4;
  small.threads_per_block = 128;
  small.cluster_size = 2;
  for (const Target& target : {Target::named("sm_75"), Target::named("sm_90"), small}) {
    for (const auto define : {row_sums, column_sums, row_softmax}) {
      for (const int64_t rows : {2, 7, 128, 5000, 1 << 20}) {
        for (const int64_t columns : {2, 33, 768, 50257, 1 << 22}) {
          const auto [work, plan] = planned(define, {rows, columns}, target);
          const std::string words = describe(plan);
          const int64_t blocks = plan.blocks_per_row * ceil_div(work.rows, plan.rows.tile());
          CHECK_THAT(!fault_in(plan, target), words);
          CHECK_THAT(plan.split != Split::Grid || blocks <= plan.blocks_per_sm * target.sm_count, words);
          CHECK_EQ(describe(planned(define, {rows, columns}, target).plan), words);
        }
      }
    }
  }
}

}  // namespace
}  // namespace nvfuser::testing
