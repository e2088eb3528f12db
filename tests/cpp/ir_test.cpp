#include <thread>

#include "fusion_fixture.h"
#include "harness.h"

namespace nvfuser::testing {
namespace {

/// A letter for each axis: [i]teration, [r]eduction or [b]roadcast.
std::string kinds(const Domain& domain) {
  std::string letters;
  for (const IterDomain* id : domain) letters += id->isReduction() ? 'r' : id->isBroadcast() ? 'b' : 'i';
  return letters;
}

TEST(ops_link_definitions_and_uses) {
  FusionFixture f;
  TensorView* x = f.input({4, 8});
  TensorView* y = exp(x);
  TensorView* z = add(x, y);
  f.fusion.addOutput(z);
  CHECK(x->isFusionInput() && !x->definition());
  CHECK(x->uses() == std::vector{y->definition(), z->definition()});
  CHECK(z->definition()->inputs() == std::vector<Val*>{x, y});
  CHECK(z->fusion() == &f.fusion);
}

TEST(exprs_are_sorted_and_leave_out_dead_code) {
  FusionFixture f;
  TensorView* x = f.input({4});
  TensorView* y = exp(x);
  neg(x);
  TensorView* z = mul(y, y);
  f.fusion.addOutput(z);
  CHECK(f.fusion.exprs() == std::vector{y->definition(), z->definition()});
}

TEST(guards_nest_and_belong_to_one_thread) {
  CHECK(!FusionGuard::getCurFusion());
  {
    FusionFixture outer;
    {
      FusionFixture inner;
      CHECK(FusionGuard::getCurFusion() == &inner.fusion);
    }
    CHECK(FusionGuard::getCurFusion() == &outer.fusion);
    const Fusion* seen_elsewhere = &outer.fusion;
    std::thread([&] { seen_elsewhere = FusionGuard::getCurFusion(); }).join();
    CHECK(!seen_elsewhere);
  }
  CHECK_ERROR(TensorViewBuilder().ndims(1).build(), "FusionGuard");
}

TEST(values_of_another_fusion_are_refused) {
  FusionFixture outer;
  TensorView* foreign = outer.input({4});
  FusionFixture inner;
  CHECK_ERROR(add(inner.input({4}), foreign), "belongs to another fusion");
  CHECK_ERROR(inner.fusion.addOutput(foreign), "belongs to another fusion");
}

TEST(only_fresh_values_become_inputs) {
  FusionFixture f;
  TensorView* x = f.input({4});
  CHECK_ERROR(f.fusion.addInput(x), "is an input already");
  CHECK_ERROR(f.fusion.addInput(neg(x)), "is computed or constant");
}

TEST(a_fusion_prints_its_maths) {
  FusionFixture f;
  TensorView* x = TensorViewBuilder().shape({4, 8}).build();
  f.fusion.addInput(x);
  f.fusion.addOutput(sum(exp(x), {1}));
  CHECK_EQ(f.fusion.toString(), R"(Inputs:
  T0_Float[i{4}, i{8}]
Outputs:
  T2_Float[i{4}, r{8}]
Math:
  T1_Float[i{4}, i{8}] = exp(T0_Float[i{4}, i{8}])
  T2_Float[i{4}, r{8}] = sum(T1_Float[i{4}, i{8}], [1])
)");
}

TEST(a_copy_shares_nothing_and_outlives_the_original) {
  Fusion copy;
  std::string text;
  {
    FusionFixture f;
    TensorView* total = sum(f.input({4, 8}), {1})->split(1, 4);
    f.fusion.addOutput(total);
    text = f.fusion.toString();
    const IrCloner cloner = Fusion::copy(&f.fusion, &copy);
    CHECK(cloner.clone(total) == copy.outputs()[0] && cloner.clone(total) != total);
    total->axis(0)->parallelize(ParallelType::BIDx);
  }
  CHECK_EQ(copy.toString(), text);
  const Fusion moved = std::move(copy);
  for (const Val* val : moved.vals()) CHECK(val->fusion() == &moved);
  for (const IterDomain* id : moved.outputs()[0]->as<TensorView>()->getLoopDomain()) CHECK(id->fusion() == &moved);
}

TEST(reduced_axes_stay_logical_but_consumers_do_not_see_them) {
  FusionFixture f;
  TensorView* total = sum(f.input({2, 3, 4}), {1});
  CHECK_EQ(kinds(total->getLogicalDomain()), "iri");
  CHECK_EQ(total->rank(), 2);
  CHECK(!total->hasRoot() && !total->hasAllocation() && total->getLoopDomain() == total->getLogicalDomain());
  CHECK_EQ(kinds(broadcast(total, {false, true, false})->getLogicalDomain()), "ibi");
}

TEST(a_stride_order_sets_the_allocation_domain) {
  FusionFixture f;
  TensorView* x = TensorViewBuilder().ndims(3).contiguity(true).strideOrder({2, 0, 1}).build();
  const Domain& logical = x->getLogicalDomain();
  CHECK(x->getMaybeAllocationDomain() == Domain{logical[0], logical[2], logical[1]});
  CHECK(x->memoryOrder() == Shape{0, 2, 1});
  CHECK(x->getLoopDomain() == logical);
  CHECK_ERROR(x->setAllocationDomain({logical[0]}, Contiguity{true}), "each of its logical axes once");
}

TEST(split_merge_and_reorder_change_the_loop_domain_alone) {
  FusionFixture f;
  TensorView* y = neg(f.input({2, 3, 4}));
  const Domain logical = y->getLogicalDomain();
  y->merge(0)->split(0, 128)->split(-1, 2, /*inner_split=*/false);
  CHECK_EQ(y->nDims(), 4);
  CHECK(y->axis(1)->extent()->constantInt() == 128 && y->axis(2)->extent()->constantInt() == 2);
  IterDomain* first = y->axis(0);
  CHECK(y->reorder({{0, -1}})->axis(3) == first);
  CHECK(y->getLogicalDomain() == logical);
  CHECK(transformsBetween(logical, y->getLoopDomain()).size() == 3);
}

TEST(a_reshape_of_stated_sizes_has_transforms_even_if_its_operand_declares_none) {
  FusionFixture f;
  TensorView* x = f.input({4, 1, 6});
  const TensorView* y = reshape(x, {4, 1, 6}, {2, -1, 1});
  CHECK_EQ(kinds(y->getLogicalDomain()), "iib");
  const auto* reshaped = y->definition()->input(0)->as<TensorView>();
  CHECK(!y->hasRoot() && reshaped->definition()->input(0)->definition()->kind() == OpKind::Squeeze);
  const std::vector<Expr*> steps = transformsBetween(reshaped->getRootDomain(), reshaped->getLogicalDomain());
  CHECK(steps.size() == 2 && steps[0]->kind() == OpKind::Split && steps[1]->kind() == OpKind::Merge);
  CHECK(reshaped->axis(1)->extent()->constantInt() == 12);
  CHECK_ERROR(f.fusion.removeExpr(steps[0]), "makes axes of");

  const Fusion copy = f.fusion;
  const TensorView* twin = copy.tensors().at(reshaped->name());
  CHECK(derivesFrom(twin->getRootDomain(), twin->getLogicalDomain()) && twin->getRootDomain()[0]->fusion() == &copy);
}

TEST(rfactor_makes_a_producer_with_a_root_domain) {
  FusionFixture f;
  TensorView* x = f.input({4, 256});
  TensorView* total = sum(x, {1})->split(1, 32);
  TensorView* partial = total->rFactor({1});
  CHECK_EQ(kinds(partial->getRootDomain()), "ir");
  CHECK_EQ(kinds(partial->getLogicalDomain()), "iri");
  CHECK_EQ(kinds(total->getLogicalDomain()), "ir");
  CHECK(total->axis(1)->extent()->constantInt() == 32);
  CHECK(total->definition()->input(0) == partial);
  CHECK(x->uses() == std::vector{partial->definition()});
}

TEST(bad_loop_transforms_are_refused) {
  FusionFixture f;
  TensorView* x = f.input({4, 256});
  TensorView* total = sum(x, {1});
  CHECK_ERROR(total->split(2, 4), "split: axis 2 is out of range");
  CHECK_ERROR(total->split(0, 0), "expected a factor from 1");
  CHECK_ERROR(total->merge(0), "only one of axes 0 and 1");
  CHECK_ERROR(total->merge(1, 1), "two different axes");
  CHECK_ERROR(total->reorder({{0, 1}, {1, 1}}), "repeats an axis or a position");
  CHECK_ERROR(x->rFactor({1}), "is not a reduction");
  CHECK_ERROR(total->rFactor({0}), "axis 0 of");
  CHECK_ERROR(total->rFactor({1}), "some but not all");
  total->axis(0)->parallelize(ParallelType::BIDx);
  CHECK_ERROR(total->split(0, 2), "already parallelized");
}

}  // namespace
}  // namespace nvfuser::testing
