// The members of Fusion that bear on a run: aliases, segments and the check of shared memory.

#include "driver/described_arguments.h"
#include "emulator/emulator.h"
#include "executor/executor.h"
#include "float_host.h"
#include "fusion_fixture.h"
#include "harness.h"
#include "ops/library.h"

namespace nvfuser::testing {
namespace {

using Vals = std::vector<Val*>;

/// A fusion of one input, which holds 0, 1, 2...
struct OneInput : FusionFixture {
  explicit OneInput(const Shape& sizes) : x(input(sizes)), given{host.counting(sizes)} {}

  std::vector<HostTensor> run() {
    Executor executor(fusion, {});
    std::vector<HostTensor> outputs = executor.execute(DescribedArguments(given).values(), emulator::device(), host);
    program = executor.last_program();
    return outputs;
  }
  float* data() const { return FloatHost::tensor(given[0].handle()).data; }

  FloatHost host;
  TensorView* x;
  KernelArgumentHolder given;
  std::shared_ptr<const Program> program;
};

bool has_alias(const Val* output, AllocationType type, const Val* input, bool is_hidden) {
  const AliasInfo alias = output->fusion()->getOutputAlias(output);
  return alias.type == type && alias.aliased_io == input && alias.hide_output == is_hidden;
}

TEST(an_alias_is_written_in_place_and_returned_only_on_request) {
  OneInput f({8});
  TensorView* negated = neg(f.x);
  CHECK(has_alias(negated, AllocationType::New, nullptr, false));
  f.fusion.aliasOutputToInput(negated, f.x, AllocationType::ReuseBuffer);
  CHECK(f.fusion.outputs() == Vals{negated});
  f.fusion.addOutputInternal(negated);
  CHECK(has_alias(negated, AllocationType::ReuseBuffer, f.x, true));
  CHECK(f.run().empty() && f.data()[5] == -5);

  f.fusion.addOutput(negated);
  CHECK(has_alias(negated, AllocationType::ReuseBuffer, f.x, false));
  const std::vector<HostTensor> outputs = f.run();
  CHECK(outputs.size() == 1 && outputs[0].data == f.data() && f.data()[5] == 5);
}

TEST(an_alias_goes_where_its_output_goes) {
  OneInput f({8});
  TensorView* first = neg(f.x);
  TensorView* second = exp(f.x);
  f.fusion.aliasOutputToInput(first, f.x, AllocationType::ReuseBuffer);
  CHECK_ERROR(f.fusion.replaceOutput(first, sum(f.x, {0})), "expected a tensor of rank 1");
  f.fusion.replaceOutput(first, second);
  CHECK(has_alias(first, AllocationType::New, nullptr, false));
  CHECK(has_alias(second, AllocationType::ReuseBuffer, f.x, true));
  CHECK_ERROR(f.fusion.removeInput(f.x), "an output is an alias of");
  f.fusion.addOutput(first);
  CHECK_ERROR(f.fusion.replaceOutput(second, first), "only one of it and");

  f.fusion.removeOutput(second);
  CHECK(f.fusion.updates().empty());
  f.fusion.aliasOutputToInput(first, f.x, AllocationType::ReuseBuffer);
  CHECK(has_alias(first, AllocationType::ReuseBuffer, f.x, false) && f.fusion.outputs() == Vals{first});
}

TEST(an_evaluated_output_is_a_view_with_no_kernel) {
  OneInput f({2, 3});
  TensorView* transposed = permute(f.x, {1, 0});
  f.fusion.addOutput(transposed);
  f.fusion.aliasOutputToInput(transposed, f.x, AllocationType::Evaluate);
  const Fusion copy = f.fusion;
  CHECK(has_alias(copy.outputs()[0], AllocationType::Evaluate, copy.inputs()[0], false));
  const std::vector<HostTensor> outputs = f.run();
  CHECK(f.program->kernels.empty() && outputs[0].data == f.data());
  CHECK(FloatHost::tensor(outputs[0].handle.get()).strides == Shape{1, 3});
  CHECK_ERROR(f.fusion.replaceOutput(transposed, neg(f.x)), "needs a kernel");

  TensorView* called = libraryCall("matmul", {f.x, transposed}, {{{}, DataType::Float, -1}})[0];
  f.fusion.addOutput(called);
  f.fusion.aliasOutputToInput(called, nullptr, AllocationType::Evaluate);
  CHECK(has_alias(called, AllocationType::Evaluate, nullptr, false));
}

TEST(an_evaluated_output_is_never_a_copy) {
  OneInput f({2, 3});
  TensorView* transposed = permute(f.x, {1, 0});
  TensorView* flat = flatten(transposed);
  f.fusion.addOutput(flat);
  f.fusion.aliasOutputToInput(flat, f.x, AllocationType::Evaluate);
  CHECK_ERROR(f.run(), "output 0 is of type Evaluate, but T2");
  f.fusion.replaceOutput(flat, transposed);
  CHECK(f.run()[0].data == f.data());
  f.fusion.aliasOutputToInput(neg(f.x), f.x, AllocationType::ReuseBuffer);
  CHECK_ERROR(f.run(), "output 0 is of type Evaluate, but T1");
}

TEST(aliases_that_cannot_hold_are_refused) {
  OneInput f({2, 3});
  TensorView* other = f.input({2, 3});
  TensorView* computed = neg(f.x);
  TensorView* view = permute(f.x, {1, 0});
  CHECK_ERROR(f.fusion.aliasOutputToInput(computed, f.x, AllocationType::New), "expected ReuseBuffer or Evaluate");
  CHECK_ERROR(f.fusion.aliasOutputToInput(computed, view, AllocationType::ReuseBuffer), "must be a tensor input");
  CHECK_ERROR(f.fusion.aliasOutputToInput(view, f.x, AllocationType::Evaluate), "is not an output");
  CHECK(f.fusion.outputs().empty());
  f.fusion.addOutput(computed);
  f.fusion.addOutput(view);
  CHECK_ERROR(f.fusion.aliasOutputToInput(computed, f.x, AllocationType::Evaluate), "needs a kernel");
  CHECK_ERROR(f.fusion.aliasOutputToInput(view, other, AllocationType::Evaluate), "is not a view of");
  f.fusion.aliasOutputToInput(computed, f.x, AllocationType::ReuseBuffer);
  CHECK_ERROR(f.fusion.aliasOutputToInput(computed, other, AllocationType::ReuseBuffer), "has an alias already");
  CHECK_ERROR(f.fusion.aliasOutputToInput(view, f.x, AllocationType::ReuseBuffer), "is written in place already");
}

TEST(a_kernel_must_take_the_shared_memory_that_is_expected) {
  OneInput f({4096});
  f.fusion.addOutput(sum(f.x, {0}));
  f.run();
  const int64_t taken = f.program->kernels.at(0).printed.shared_bytes;
  CHECK(taken > 0);
  f.fusion.setExpectedDynamicSmemBytes(taken);
  CHECK_EQ(*static_cast<float*>(f.run()[0].data), 4095.0F * 2048);
  f.fusion.setExpectedDynamicSmemBytes(0);
  CHECK_ERROR(f.run(), "takes " + std::to_string(taken) + " bytes of dynamic shared memory");
  CHECK_ERROR(f.fusion.setExpectedDynamicSmemBytes(-2), "expected a size or -1");
}

/// Each group as "inputs: ops -> outputs", with tensors by their numbers.
std::string outline(const SegmentedFusion& segmented) {
  std::string text;
  const auto list = [&](const Vals& vals) {
    for (const Val* val : vals) {
      CHECK(val->fusion() == segmented.completeFusion());
      text += val->isScalar() ? " size" : " T" + std::to_string(val->name());
    }
  };
  for (const SegmentedGroup* group : segmented.groups()) {
    text += "[" + std::to_string(group->groupId());
    list(group->inputs());
    text += ':';
    for (const Expr* expr : group->exprs()) text += " " + expr->opName();
    text += " ->";
    list(group->outputs());
    text += ']';
  }
  return text;
}

TEST(a_normalization_is_one_segment) {
  OneInput f({16, 64});
  f.fusion.addOutput(sub(f.x, max(f.x, {1}, /*keep_dim=*/true)));
  const std::unique_ptr<SegmentedFusion> segmented = f.fusion.segment(f.given);
  CHECK_ERROR(f.fusion.segment({}), "expected 1 input, but got 0");
  f.fusion.clear();
  CHECK(!segmented->isSegmented());
  CHECK_EQ(outline(*segmented), "[0 T0: max broadcast sub -> T3]");
  CHECK_CONTAINS(segmented->toString(), "Group 0:\n  Inputs:\n    T0_Float");
}

TEST(a_library_call_is_a_segment_of_its_own) {
  OneInput f({16, 16});
  TensorView* before = exp(f.x);
  TensorView* called = libraryCall("matmul", {before, f.x}, {{shape(before), DataType::Float, -1}})[0];
  f.fusion.addOutput(sum(neg(called), {1}));
  const std::unique_ptr<SegmentedFusion> segmented = f.fusion.segment(f.given);
  CHECK(segmented->isSegmented());
  CHECK_EQ(outline(*segmented), "[0 T0: exp -> T1][1 T0 size size T1: matmul -> T2][2 T2: neg sum -> T4]");
}

TEST(segments_cover_results_that_no_kernel_stores_by_name) {
  OneInput f({16, 64});
  f.fusion.addOutput(permute(f.x, {1, 0}));
  CHECK_EQ(outline(*f.fusion.segment(f.given)), "[0 T0: permute -> T1]");
  f.fusion.replaceOutput(f.fusion.outputs()[0], f.x);
  CHECK(f.fusion.segment(f.given)->groups().empty());
  f.fusion.aliasOutputToInput(set(neg(f.x)), f.x, AllocationType::ReuseBuffer);
  f.fusion.removeOutput(f.x);
  CHECK_EQ(outline(*f.fusion.segment(f.given)), "[0 T0: neg set -> T3]");
}

}  // namespace
}  // namespace nvfuser::testing
