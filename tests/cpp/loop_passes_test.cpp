#include "harness.h"
#include "kernel/passes.h"

namespace nvfuser::kir {
namespace {

enum : BufferId { kTensor, kRegisters, kShared, kPartials };

const Index thread = Index::counter("thread", 128);
const Index lane = Index::counter("lane", 4);

Kernel kernel_of(Block body) {
  return {.buffers = {{"tensor", DataType::Float, Space::Tensor},
                      {"registers", DataType::Float, Space::Local, 4},
                      {"shared", DataType::Float, Space::Block, 128},
                      {"partials", DataType::Float, Space::Grid, 128}},
          .body = std::move(body)};
}

Value load(BufferId buffer, const Index& index) {
  return {.kind = Value::Kind::Load, .dtype = DataType::Float, .index = index, .buffer = buffer};
}

Statement let(const char* name, const Value& value) { return {Let{name, value, DataType::Float}}; }
Statement write(BufferId buffer, const Index& index = 0) {
  return {Store{buffer, index, constant(0.0, DataType::Float)}};
}
Statement fetch(const Index& offset) { return {Store{kRegisters, lane, load(kTensor, offset)}}; }
Statement lanes(LoopKind kind, Block body) { return {Loop{"lane", 0, 4, 1, kind, std::move(body)}}; }
Statement when(const Condition& condition, Block body) { return {If{condition, std::move(body)}}; }

/// The statements in a word each, with their nesting.
std::string outline(const Block& block) {
  const auto tests = [](const Condition& condition) {
    std::string text;
    for (const Bound& bound : condition.bounds()) text += "(" + bound.index.to_string() + ")";
    return text;
  };
  const Overloaded word{
      [](const Let& let) { return let.name; },
      [](const Store&) { return std::string("store"); },
      [](const VectorCopy& copy) { return "copy" + std::to_string(copy.width); },
      [](Barrier) { return std::string("sync"); },
      [](const Loop& loop) { return "for{" + outline(loop.body) + "}"; },
      [&](const If& branch) {
        const std::string otherwise = branch.otherwise.empty() ? "" : "else{" + outline(branch.otherwise) + "}";
        return "if" + tests(branch.condition) + "{" + outline(branch.body) + "}" + otherwise;
      },
      [](const auto&) { return std::string("other"); },
  };
  std::string text;
  for (const Statement& statement : block) text += (text.empty() ? "" : " ") + std::visit(word, statement.node);
  return text;
}

std::string after(Kernel (*pass)(Kernel), Block body) { return outline(pass(kernel_of(std::move(body))).body); }

TEST(hoist_lifts_what_does_not_depend_on_the_loop) {
  const Value of_varying{.kind = Value::Kind::Variable, .dtype = DataType::Float, .text = "varying"};
  const Block body{let("varying", index_value(lane)), let("fixed", index_value(thread)), let("derived", of_varying)};
  CHECK_EQ(after(hoist, {lanes(LoopKind::Unrolled, body)}), "fixed for{varying derived}");
}

TEST(hoist_leaves_a_load_of_what_the_loop_writes) {
  const Block body{let("a", load(kRegisters, 0)), let("b", load(kTensor, 0)), write(kRegisters)};
  CHECK_EQ(after(hoist, {lanes(LoopKind::Unrolled, body)}), "b for{a store}");
}

TEST(hoist_never_runs_a_load_that_might_not_have_run) {
  const Block body{let("a", load(kTensor, thread))};
  CHECK_EQ(after(hoist, {lanes(LoopKind::Serial, body)}), "for{a}");
  CHECK_EQ(after(hoist, {when(Condition::below(thread, 100), body)}), "if(thread){a}");
}

TEST(hoist_splits_a_test_around_the_loop) {
  const Condition both = Condition::below(thread, 100) & Condition::below(lane, 3);
  CHECK_EQ(after(hoist, {lanes(LoopKind::Unrolled, {when(both, {fetch(lane)})})}), "if(thread){for{if(lane){store}}}");
}

TEST(vectorize_takes_the_widest_aligned_access) {
  const auto vectorized = [](const Index& offset) {
    return after(vectorize, {lanes(LoopKind::Vector, {fetch(offset)})});
  };
  CHECK_EQ(vectorized(thread * 4 + lane), "copy4");
  CHECK_EQ(vectorized(thread * 6 + lane), "copy2 copy2");
  CHECK_EQ(vectorized(thread * 4 + lane + 1), "copy4");  // cut out of two aligned vectors
  CHECK_EQ(vectorized(thread * 8 + lane * 2), "for{store}");
}

TEST(vectorize_respects_the_alignment_of_the_tensor) {
  Kernel kernel = kernel_of({lanes(LoopKind::Vector, {fetch(thread * 4 + lane)})});
  kernel.buffers[kTensor].alignment = 8;
  CHECK_EQ(outline(vectorize(kernel).body), "copy2 copy2");
}

TEST(vectorize_loads_an_aligned_vector_if_any_lane_is_inside) {
  const Index offset = thread * 4 + lane;
  CHECK_EQ(after(vectorize, {lanes(LoopKind::Vector, {when(Condition::below(offset, 101), {fetch(offset)})})}),
           "if(thread * 4){copy4}");
}

TEST(vectorize_keeps_the_loop_for_a_ragged_end_that_is_not_aligned) {
  const Index offset = thread * 4 + lane;
  CHECK_EQ(after(vectorize, {lanes(LoopKind::Vector, {when(Condition::below(offset, 101), {fetch(offset + 1)})})}),
           "if(thread * 4 + 3){copy4}else{for{if(thread * 4 + lane){store}}}");
}

TEST(barriers_separate_reads_from_writes_and_nothing_else) {
  const Statement read = let("read", load(kShared, 0));
  CHECK_EQ(after(place_barriers, {write(kShared), read, read, write(kShared)}), "store sync read read sync store");
  CHECK_EQ(after(place_barriers, {write(kRegisters), let("own", load(kRegisters, 0))}), "store own");
  CHECK_EQ(after(place_barriers, {write(kShared), {Barrier{}}, read}), "store sync read");
}

TEST(barriers_stay_outside_branches) {
  const Statement read = when(Condition::below(thread, 1), {let("read", load(kShared, 0))});
  CHECK_EQ(after(place_barriers, {write(kShared), read}), "store sync if(thread){read}");
}

TEST(barriers_protect_one_iteration_of_a_loop_from_the_last) {
  const Block body{write(kShared), let("read", load(kShared, 0))};
  CHECK_EQ(after(place_barriers, {lanes(LoopKind::Serial, body)}), "for{sync store sync read}");
}

TEST(the_verifier_catches_each_kind_of_fault) {
  const auto is_refused = [](Block body, bool uses_dependent_launch = false) {
    body.insert(body.begin(), {Let{"thread", {.kind = Value::Kind::Variable, .text = "threadIdx.x"}}});
    Kernel kernel = kernel_of(std::move(body));
    kernel.launch.uses_dependent_launch = uses_dependent_launch;
    return testing::throws_internal_error([&] { verify(kernel); });
  };
  const Statement read = let("x", load(kTensor, thread));
  CHECK(!is_refused({{WaitForPreviousKernel{}}, read, {Declare{kRegisters}}, write(kRegisters), {Barrier{}}}, true));
  CHECK(is_refused({read, {WaitForPreviousKernel{}}}, true));
  CHECK(is_refused({{AdmitNextKernel{}}, {WaitForPreviousKernel{}}}, true));
  CHECK(is_refused({let("x", load(kTensor, lane))}));
  CHECK(is_refused({write(kRegisters)}));
  CHECK(is_refused({write(kTensor)}));
  CHECK(is_refused({when(Condition::below(thread, 3), {{Barrier{}}})}));
}

TEST(a_launch_of_its_own_gets_barriers_and_leaves_none_to_the_next) {
  const Block first{write(kShared), let("near", load(kShared, 0)), write(kPartials)};
  const Block body{when(Condition::below(Index::counter(kLaunchSymbol, 2), 1), first), let("far", load(kPartials, 0)),
                   write(kShared)};
  CHECK_EQ(after(place_barriers, body), "if(launch){store sync near store} far store");
}

}  // namespace
}  // namespace nvfuser::kir
