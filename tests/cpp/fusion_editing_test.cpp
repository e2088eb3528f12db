// A Fusion's lifetime, its editing and its queries.

#include <algorithm>
#include <sstream>

#include "fusion_fixture.h"
#include "harness.h"
#include "ops/factories.h"
#include "ops/library.h"
#include "ops/random.h"
#include "schedule/propagation.h"
#include "upstream/example_inputs.h"

namespace nvfuser::testing {
namespace {

using Vals = std::vector<Val*>;

Val* number(int64_t value) { return IrBuilder::create<Val>(value); }

/// z = neg(exp(x))
struct Chain : FusionFixture {
  Chain() { fusion.addOutput(z); }

  TensorView* x = input({4, 8});
  TensorView* y = exp(x);
  TensorView* z = neg(y);
};

TEST(fusions_are_assigned_moved_swapped_and_cleared) {
  Chain f;
  const std::string text = f.fusion.toString();
  Fusion other;
  other = f.fusion;
  CHECK_EQ(other.toString(), text);
  CHECK(other.inputs()[0] != f.x && other.outputs()[0]->isFusionOutput() && !other.inContainer(f.x));

  other = std::move(f.fusion);
  CHECK(other.inputs()[0] == f.x && f.x->fusion() == &other);
  CHECK(f.fusion.vals().empty());  // NOLINT(bugprone-use-after-move)
  nvfuser::swap(other, f.fusion);
  CHECK(f.x->fusion() == &f.fusion && other.inputs().empty());

  f.fusion.manage("key", 1);
  f.fusion.setExpectedDynamicSmemBytes(16);
  CHECK_EQ(Fusion(f.fusion).expectedDynamicSmemBytes(), 16);
  f.fusion.clear();
  const IrContainer& container = f.fusion;
  CHECK(container.vals().empty() && container.unordered_exprs().empty() && f.fusion.outputs().empty());
  CHECK(!f.fusion.hasManaged("key") && f.fusion.expectedDynamicSmemBytes() == -1);
  CHECK_EQ(f.input({4})->name(), 0);
}

TEST(a_fusion_that_is_assigned_to_itself_keeps_its_nodes) {
  Chain f;
  Fusion& same = f.fusion;
  f.fusion = same;
  CHECK(f.fusion.outputs() == Vals{f.z});
  CHECK(Fusion::copy(&same, &f.fusion).clone(f.y) == f.y);
  f.fusion = std::move(same);
  CHECK(f.fusion.outputs() == Vals{f.z} && f.fusion.inContainer(f.y));
}

TEST(ops_need_the_fusion_of_their_operands_to_be_active) {
  Chain f;
  {
    const FusionGuard none(nullptr);
    CHECK_ERROR(neg(f.x), "under a FusionGuard");
    CHECK_ERROR(sum(f.x, {0}), "under a FusionGuard");
    CHECK_ERROR(number(1), "under a FusionGuard");
    Fusion other;
    FusionGuard::setCurFusion(&other);
    CHECK_ERROR(sum(f.x, {0}), "belongs to another fusion");
    CHECK_ERROR(permute(f.x, {1, 0}), "belongs to another fusion");
    CHECK(other.vals().empty());
  }
  CHECK(FusionGuard::getCurFusion() == &f.fusion);
}

TEST(inputs_and_outputs_are_removed_and_replaced) {
  Chain f;
  f.fusion.addOutput(f.x);
  f.fusion.addOutputInternal(f.z);
  f.fusion.replaceOutput(f.z, f.y);
  CHECK(f.fusion.outputs() == Vals{f.y, f.x, f.y});
  CHECK(f.y->isFusionOutput() && !f.z->isFusionOutput());
  CHECK_ERROR(f.fusion.replaceOutput(f.z, f.y), "is not an output");
  CHECK_ERROR(f.fusion.replaceOutput(f.y, nullptr), "got none");

  f.fusion.removeOutput(f.y);
  CHECK(f.fusion.outputs() == Vals{f.x} && !f.y->isFusionOutput() && f.fusion.exprs().empty());
  CHECK_ERROR(f.fusion.removeOutput(f.y), "is not an output");

  f.fusion.validateInputs();
  f.fusion.removeInput(f.x);
  CHECK(f.fusion.inputs().empty() && !f.x->isFusionInput());
  CHECK_ERROR(f.fusion.removeInput(f.x), "is not an input");
  CHECK_ERROR(f.fusion.validateInputs(), "T0_Float[i{s0}, i{s1}] is neither an input");
}

TEST(a_removed_expression_is_unlinked) {
  Chain f;
  Expr* removed = f.y->definition();
  f.fusion.removeExpr(removed);
  CHECK(!f.fusion.definition(f.y) && f.x->uses().empty() && !f.fusion.inContainer(removed));
  CHECK(f.fusion.unordered_exprs() == std::vector{f.z->definition()});
  CHECK_ERROR(f.fusion.removeExpr(removed), "has been removed");
  CHECK_ERROR(f.fusion.validateInputs(), "is neither an input");
}

TEST(a_removed_value_takes_its_definition_and_uses_along) {
  Chain f;
  CHECK_ERROR(f.fusion.removeVal(f.x), "call removeInput first");
  CHECK_ERROR(f.fusion.removeVal(f.z), "call removeOutput first");
  CHECK_ERROR(f.fusion.removeVal(f.x->axis(0)->extent()), "is an axis or an extent of T0");
  IterDomain* merged = f.y->merge(0)->axis(0);
  f.y->split(0, 4);
  CHECK_ERROR(f.fusion.removeVal(merged), "is an axis or an extent of T1");

  f.fusion.removeVal(f.y);
  CHECK(f.x->uses().empty() && !f.z->definition() && std::ranges::count(f.fusion.vals(), f.y) == 0);
  CHECK_ERROR(neg(f.y), "has been removed");
  f.fusion.registerExactMapping(merged, f.x->axis(0));
  f.fusion.removeVal(merged->extent());
  CHECK(!f.fusion.inContainer(merged) && !f.fusion.hasRegisteredExactMappings());

  Fusion copy;
  CHECK(!Fusion::copy(&f.fusion, &copy).clone(f.y));
  CHECK_EQ(copy.vals().size(), f.fusion.vals().size());
}

TEST(a_new_definition_replaces_the_old_one) {
  Chain f;
  const Expr* old = f.z->definition();
  Expr* direct = IrBuilder::create<Expr>(OpKind::Elementwise, "sin", Vals{f.x}, Vals{f.z});
  CHECK(f.fusion.definition(f.z) == direct && f.fusion.exprs() == std::vector{direct});
  CHECK(f.y->uses().empty() && !f.fusion.inContainer(old));
  CHECK_ERROR(IrBuilder::create<Expr>(OpKind::Elementwise, "sin", Vals{f.y}, Vals{f.x}), "cannot be defined");
}

TEST(a_transform_is_removed_only_if_no_tensor_needs_it) {
  Chain f;
  IterDomain* merged = f.y->merge(0)->axis(0);
  f.y->split(0, 8)->swizzle(SwizzleType::XOR, 0, 1);
  const std::vector<Expr*> steps = transformsBetween(f.y->getLogicalDomain(), f.y->getLoopDomain());
  CHECK_EQ(steps.size(), 3U);
  for (Expr* step : steps) CHECK_ERROR(f.fusion.removeExpr(step), "makes axes of T1");
  CHECK_ERROR(IrBuilder::create<Expr>(OpKind::Merge, "merge", Vals{f.x->axis(0), f.x->axis(1)}, Vals{merged}),
              "makes axes of T1");
  f.y->setLoopDomain(f.y->getLogicalDomain());
  for (Expr* step : steps) f.fusion.removeExpr(step);
  f.fusion.removeVal(merged);
  CHECK_ERROR(merged->parallelize(ParallelType::TIDx), "has been removed");
}

TEST(a_removed_tensor_cannot_be_scheduled) {
  Chain f;
  TensorView* y = f.y;
  f.fusion.removeVal(y);
  const std::vector<std::function<void()>> uses = {
      [&] { y->split(0, 2); },
      [&] { y->merge(0); },
      [&] { y->reorder({{0, 1}}); },
      [&] { y->swizzle(SwizzleType::XOR, 0, 1); },
      [&] { y->rFactor({0}); },
      [&] { y->setLoopDomain(y->getLogicalDomain()); },
      [&] { y->setAllocationDomain(y->getLogicalDomain(), true); },
      [&] { y->setMemoryType(MemoryType::Shared); },
      [&] { y->cacheAfter(); },
      [&] { y->cacheBefore(); },
      [&] { y->cacheFork(); },
      [&] { y->inlineAt(1); },
      [&] { y->computeAt(f.z, 1); },
      [&] { scheduler_utils::transformAllLike(y); },
      [&] { scheduler_utils::parallelizeAllLike(y); },
      [&] { MaxLogicalDomainInfoSpanningTree{y}; },
  };
  for (const auto& use : uses) CHECK_ERROR(use(), "has been removed");
}

void redefine(Val* result, OpKind kind, const char* name, const Vals& operands, const Shape& attributes = {}) {
  IrBuilder::create<Expr>(kind, name, operands, Vals{result}, attributes);
}

TEST(a_definition_that_does_not_fit_is_refused_and_the_old_one_stays) {
  using enum OpKind;
  Chain f;
  TensorView* row = f.input({8});
  TensorView* total = sum(f.x, {0});
  TensorView* column = broadcast(row, {false, true});
  Val* two = number(2);
  const std::string before = f.fusion.mathToString(false);
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {row}), "neg: expected a rank-1 tensor of Float, but got T1");
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {two}), "neg: expected a scalar of Float, but got T1");
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {}), "at least one operand");
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {f.x->axis(0)}), "not axes");
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {f.y}), "would be computed from itself");
  CHECK_ERROR(redefine(f.y, Elementwise, "neg", {f.z}), "would be computed from itself");
  CHECK_ERROR(redefine(total, Elementwise, "neg", {row}), "no reduction axis");
  CHECK_ERROR(redefine(column, Elementwise, "neg", {f.x}), "a broadcast axis only where operands have one");
  CHECK_ERROR(redefine(total, Reduce, "sum", {f.x}, {1}), "reduces those that are listed");
  CHECK_ERROR(redefine(f.y, Permute, "permute", {f.x}, {1, 1}), "distinct axes");
  CHECK_ERROR(redefine(f.y, Scan, "cumsum", {f.x}, {2}), "distinct axes");
  CHECK_ERROR(redefine(f.y, Broadcast, "broadcast", {row}, {1, 1}), "a 0 for each axis");
  CHECK_ERROR(redefine(f.y, Reshape, "reshape", {f.x, two}), "expected 3 operands and 0 attributes");
  CHECK_ERROR(redefine(f.y, Reshape, "reshape", {f.x, two, row}), "integer scalars");
  CHECK_ERROR(redefine(f.y, Gather, "gather", {f.x, f.x}, {0}), "expected a rank-2 tensor of Int");
  CHECK_ERROR(redefine(f.y, Random, "random_uniform", {two, two, two, two}, {0}), "nextRandomDraw");
  CHECK_ERROR(redefine(f.y, Library, "matmul", {f.x}, {2, -1}), "a count of operands");
  for (auto kind = static_cast<uint8_t>(Reduce); kind <= static_cast<uint8_t>(Swizzle); ++kind)
    CHECK_ERROR(redefine(f.y, static_cast<OpKind>(kind), "op", {two}), "op: expected");
  CHECK_EQ(f.fusion.mathToString(false), before);
}

TEST(a_definition_of_the_wrong_types_or_sizes_is_refused_when_bound) {
  using enum OpKind;
  Chain f;
  const auto bound_with = [&](Val* result, const char* name, const Vals& operands) {
    redefine(result, Elementwise, name, operands);
    return error_of([&] { bind_arguments(f.fusion, f.arguments); });
  };
  CHECK_CONTAINS(bound_with(f.y, "add", {f.x}), "add: expected 2 operands");
  CHECK_CONTAINS(bound_with(f.y, "absent", {f.x}), "no elementwise op named 'absent'");
  CHECK_CONTAINS(bound_with(f.y, "abs", {castOp(DataType::Half, f.x)}), "abs: expected operand 0 to be cast to Float");
  CHECK_CONTAINS(bound_with(f.y, "where", {f.x, f.x, f.x}), "where: expected operand 0 to be cast to Bool");
  CHECK_CONTAINS(bound_with(f.y, "gcd", {f.x, f.x}), "gcd: expected integer operands");
  CHECK_CONTAINS(bound_with(f.y, "isnan", {f.x}), "isnan: expected a result of Bool");
  CHECK_EQ(bound_with(f.y, "abs", {f.x}), "no error");
  TensorView* tall = reshape(f.x, {number(16), number(2)});
  f.fusion.addOutput(tall);
  CHECK_CONTAINS(bound_with(tall, "neg", {f.x}), "neg: it gives sizes [4, 8] to");
}

TEST(a_reduction_that_is_cut_off_becomes_an_input) {
  FusionFixture f;
  TensorView* x = f.input({3, 5, 4});
  TensorView* total = sum(x, {0});
  f.fusion.addOutput(neg(total));
  f.fusion.removeExpr(total->definition());
  f.fusion.removeInput(x);
  f.fusion.addInput(total);
  CHECK(example_arguments("test", f.fusion, {}).arguments[0].strides[0] > 0);

  const Shape sizes = {5, 4};
  const auto check_with = [&](const Shape& strides) {
    const Argument given{.is_tensor = true, .dtype = DataType::Float, .sizes = sizes, .strides = strides};
    return error_of([&] { check_arguments(f.fusion, {&given, 1}); });
  };
  CHECK_EQ(check_with({4, 1}), "no error");
  CHECK_CONTAINS(check_with({0, 1}), "axis 0 is declared contiguous");
}

TEST(queries_see_what_is_live) {
  FusionFixture f;
  TensorView* x = f.input({4});
  TensorView* unused = f.input({4});
  Val* four = number(4);
  Val* fill = IrBuilder::create<Val>(2.0, DataType::Float);
  TensorView* twos = full({four}, fill, DataType::Float);
  TensorView* total = add(x, twos);
  const std::vector<TensorView*> sorted =
      libraryCall("sort", {total}, {{{four}, DataType::Float, -1}, {{four}, DataType::Int, -1}});
  const TensorView* dead = neg(x);
  f.fusion.addOutput(total);
  f.fusion.addOutput(sorted[0]);

  CHECK(f.fusion.inputsAndCreated() == Vals{x, unused, twos});
  CHECK(f.fusion.getTerminatingOutputs() == Vals{sorted[0]});
  CHECK(std::ranges::is_permutation(f.fusion.inputsOf(total), Vals{x, fill, four}));
  CHECK(f.fusion.inputsOf(x) == Vals{x});
  CHECK(f.fusion.usedMathVals() == Vals{x, twos, total, sorted[0], sorted[1]});
  CHECK(f.fusion.terminatingMathVals() == Vals{sorted[0], sorted[1]});
  CHECK(f.fusion.allTvs() == std::vector{x, unused, twos, total, sorted[0], sorted[1]});
  CHECK(f.fusion.unordered_uses(x) == std::unordered_set{total->definition()});
  CHECK(x->uses().back() == dead->definition());
  CHECK(four->isScalar() && four->isConst() && !x->isScalar() && x->getDataType() == DataType::Float);
}

TEST(only_live_random_ops_make_a_fusion_stochastic) {
  Chain f;
  TensorView* noise = rand({number(4)}, DataType::Float);
  CHECK(!f.fusion.isStochastic());
  f.fusion.addOutput(noise);
  CHECK(f.fusion.isStochastic());
}

TEST(a_fusion_that_forwards_or_is_empty_is_a_no_op) {
  Chain f;
  CHECK(!f.fusion.isNoOp());
  f.fusion.replaceOutput(f.z, f.x);
  CHECK(f.fusion.isNoOp());
  TensorView* empty = TensorViewBuilder().shape({0, 3}).build();
  f.fusion.addInput(empty);
  f.fusion.addOutput(neg(empty));
  CHECK(f.fusion.isNoOp());
  f.fusion.addOutput(sum(empty, {0}));  // three zeros
  CHECK(!f.fusion.isNoOp());
}

TEST(a_size_that_may_be_one_is_a_dynamic_transform) {
  Chain f;
  f.fusion.addOutput(reshape(f.x, {number(2), number(16)}));
  CHECK(!f.fusion.hasDynamicTransform());
  f.fusion.addOutput(reshape(f.x, {number(2), number(-1)}));
  CHECK(f.fusion.hasDynamicTransform());
}

TEST(exact_mappings_join_and_follow_a_copy) {
  Chain f;
  CHECK(!f.fusion.hasRegisteredExactMappings());
  f.fusion.registerExactMapping(f.x->axis(0), f.y->axis(1));
  f.fusion.registerExactMapping(f.z->axis(0), f.y->axis(1));
  f.fusion.registerExactMapping(f.x->axis(1), f.z->axis(1));
  Fusion copy;
  const IrCloner cloner = Fusion::copy(&f.fusion, &copy);
  f.fusion.resetExactMappings();
  CHECK(!f.fusion.hasRegisteredExactMappings() && copy.hasRegisteredExactMappings());

  const DisjointSets<IterDomain*> sets = copy.registeredExactMappings();
  IterDomain* first = cloner.clone(f.x->axis(0));
  CHECK(sets.size() == 2 && sets.getDisjointSetOf(first).size() == 3);
  CHECK(sets.strictAreMapped(first, cloner.clone(f.z->axis(0))));
  CHECK(!sets.strictAreMapped(first, cloner.clone(f.z->axis(1))));
  CHECK(!sets.permissiveAreMapped(first, f.x->axis(0)));
  CHECK_ERROR(sets.strictAreMapped(first, f.x->axis(0)), "in none of the sets");

  CHECK_ERROR(f.fusion.registerExactMapping(first, f.x->axis(0)), "belongs to another fusion");
  const TensorView* sized = TensorViewBuilder().shape({3, 4}).build();
  CHECK_ERROR(f.fusion.registerExactMapping(sized->axis(0), sized->axis(1)), "differ in size");
}

TEST(users_checks_stream_their_messages) {
  int evaluated = 0;
  NVF_CHECK(evaluated == 0, ++evaluated);
  NVF_ERROR(evaluated == 0);
  CHECK_ERROR(NVF_CHECK(evaluated == 1, "expected ", 1, " but got ", 0.5), "expected 1 but got 0.5 (`evaluated == 1`");
  CHECK_ERROR(NVF_ERROR(evaluated == 1), "`evaluated == 1` is false at");
}

TEST(enums_stream_their_names) {
  std::ostringstream text;
  text << DataType::Index << ' ' << DataType::Float4_e2m1fn << ' ' << ParallelType::TIDx << ' ' << IterType::Symbolic;
  CHECK_EQ(text.str(), "Int Float4_e2m1fn TIDx Symbolic");
  CHECK_ERROR(NVF_CHECK(false, DataType::Half, " in ", MemoryType::Shared), "Half in Shared");
}

TEST(a_builder_takes_plain_flags_and_refuses_a_negative_rank) {
  const FusionFixture f;
  const Contiguity expected = {true, false};
  CHECK(TensorViewBuilder().ndims(2).contiguity(std::vector{true, false}).build()->getContiguity() == expected);
  CHECK(TensorViewBuilder().ndims(2).contiguity({true, false}).build()->getContiguity() == expected);
  CHECK_ERROR(TensorViewBuilder().ndims(-1).build(), "ndims: expected 0 to 32, but got -1");
}

TEST(launch_parameters_tell_unset_sizes_from_one) {
  LaunchParams params(6, -1, -1, 32, 4);
  CHECK(params.gdimx() == 6 && params.gdimy() == 1 && params.nThreads() == 128 && params.nBlocks() == 6);
  CHECK(!params.hasDim(ParallelType::BIDy) && params.getRawVal(ParallelType::BIDy) == -1);
  params.bind(2, ParallelType::TIDz);
  CHECK_EQ(params.toString(), "LaunchParams(gdimx=6, gdimy=-1, gdimz=-1, bdimx=32, bdimy=4, bdimz=2)");
  CHECK_ERROR(params.bind(0, ParallelType::TIDx), "expected a positive size or -1");
  CHECK_ERROR(params.bind(4, ParallelType::Unroll), "expected a thread or a block index");
}

}  // namespace
}  // namespace nvfuser::testing
