#include "schedule/id_model.h"

#include "fusion_fixture.h"
#include "harness.h"

namespace nvfuser::testing {
namespace {

using enum IdMappingMode;

/// The initials of the modes that map two axes.
std::string modes_mapping(IterDomain* a, IterDomain* b) {
  const IdModel model(a->fusion(), /*build_graphs=*/true);
  std::string initials;
  for (size_t i = 0; const IdMappingMode mode : {EXACT, ALMOSTEXACT, BROADCAST, PERMISSIVE, LOOP}) {
    if (model.idGraph(mode).disjointValSets().strictAreMapped(a, b)) initials += "EABPL"[i];
    ++i;
  }
  return initials;
}

TEST(id_model_follows_axes_through_ops) {
  FusionFixture f;
  TensorView* x = f.input({4, 8});
  TensorView* y = f.input({8, 4});
  TensorView* unused = f.input({4});
  TensorView* total = sum(cumsum(add(x, permute(y, {1, 0})), 0), {1});
  TensorView* joined = cat({x, x}, 1);
  f.fusion.addOutput(total);
  f.fusion.addOutput(joined);
  CHECK_EQ(modes_mapping(x->axis(0), y->axis(1)), "EABP");
  CHECK_EQ(modes_mapping(total->axis(0), joined->axis(0)), "EABP");
  CHECK_EQ(modes_mapping(total->axis(1), y->axis(0)), "EABP");
  CHECK_EQ(modes_mapping(x->axis(0), y->axis(0)), "");
  CHECK_EQ(modes_mapping(x->axis(1), joined->axis(1)), "");
  CHECK_EQ(modes_mapping(x->axis(0), unused->axis(0)), "");
}

TEST(id_model_maps_what_equal_transforms_make) {
  FusionFixture f;
  TensorView* x = f.input({4, 8});
  TensorView* middle = neg(x)->merge(0)->split(0, 8);
  TensorView* last = exp(middle)->merge(0)->split(0, 4);
  f.fusion.addOutput(last);
  x->merge(0)->split(0, 4);
  CHECK_EQ(modes_mapping(x->axis(1), last->axis(1)), "EABP");
  CHECK_EQ(modes_mapping(x->axis(0), last->axis(1)), "");
  CHECK_EQ(modes_mapping(middle->axis(1), last->axis(1)), "");
}

TEST(id_model_reaches_across_an_rfactor) {
  FusionFixture f;
  TensorView* x = f.input({64});
  TensorView* total = sum(x, {0})->split(0, 8);
  f.fusion.addOutput(total);
  const TensorView* partial = total->rFactor({0});
  x->split(0, 8);
  CHECK_EQ(modes_mapping(x->axis(0), partial->axis(0)), "EABP");
  CHECK_EQ(modes_mapping(x->axis(1), total->axis(0)), "EABP");
}

TEST(id_model_sees_through_transforms_by_one) {
  FusionFixture f;
  TensorView* x = f.input({4, 8});
  TensorView* y = neg(x)->split(1, 1)->split(0, 1, /*inner_split=*/false);
  TensorView* z = broadcast(x, {true, false, false})->merge(0);
  f.fusion.addOutput(y);
  f.fusion.addOutput(z);
  CHECK_EQ(modes_mapping(x->axis(0), y->axis(1)), "A");
  CHECK_EQ(modes_mapping(x->axis(1), y->axis(2)), "A");
  CHECK_EQ(modes_mapping(x->axis(1), y->axis(3)), "");
  CHECK_EQ(modes_mapping(x->axis(0), z->axis(0)), "AP");
}

TEST(id_model_tells_stretched_axes_from_exact_ones) {
  FusionFixture f;
  TensorView* column = f.input({4});
  TensorView* matrix = f.input({4, 8});
  TensorView* widened = broadcast(column, {false, true});
  TensorView* negated = neg(widened);
  TensorView* total = add(negated, matrix);
  TensorView* expanded = expand_as(widened, matrix);
  TensorView* maybe_one = reshape(column, {IrBuilder::create<Val>(int64_t{-1})});
  for (TensorView* output : {total, expanded, add(maybe_one, matrix)}) f.fusion.addOutput(output);
  CHECK_EQ(modes_mapping(widened->axis(1), negated->axis(1)), "EABP");
  CHECK_EQ(modes_mapping(widened->axis(1), matrix->axis(1)), "BP");
  CHECK_EQ(modes_mapping(widened->axis(1), expanded->axis(1)), "BP");
  CHECK_EQ(modes_mapping(maybe_one->axis(0), matrix->axis(1)), "BP");

  for (TensorView* tensor : {widened, negated, total}) tensor->merge(0)->split(0, 4);
  column->split(0, 4);
  CHECK_EQ(modes_mapping(negated->axis(1), total->axis(1)), "BP");
  CHECK_EQ(modes_mapping(column->axis(1), total->axis(1)), "P");
}

TEST(id_model_maps_loops_that_are_inlined) {
  FusionFixture f;
  TensorView* first = neg(f.input({4, 8}))->split(1, 2);
  TensorView* second = exp(first)->split(1, 2);
  TensorView* third = sin(second)->split(1, 2);
  f.fusion.addOutput(third);
  first->inlineAt(1);
  second->inlineAt(2);
  CHECK_EQ(modes_mapping(first->axis(0), third->axis(0)), "EABPL");
  CHECK_EQ(modes_mapping(second->axis(1), third->axis(1)), "EABPL");
  CHECK_EQ(modes_mapping(first->axis(1), second->axis(1)), "EABP");
  CHECK_EQ(modes_mapping(second->axis(2), third->axis(2)), "EABP");
}

TEST(id_model_honours_registered_mappings) {
  FusionFixture f;
  TensorView* a = neg(f.input({8}))->split(0, 2);
  TensorView* b = neg(f.input({8}))->split(0, 2);
  f.fusion.addOutput(a);
  f.fusion.addOutput(b);
  CHECK_EQ(modes_mapping(a->axis(0), b->axis(0)), "");
  f.fusion.registerExactMapping(a->getLogicalDomain()[0], b->getLogicalDomain()[0]);
  CHECK_EQ(modes_mapping(a->axis(0), b->axis(0)), "EABP");
}

TEST(id_model_joins_an_operand_to_the_root_domain) {
  FusionFixture f;
  TensorView* x = f.declared_input({4, 6});
  TensorView* y = reshape(x, {4, 6}, {6, 4});
  TensorView* head = slice(x, {0, 0}, {4, 3});
  TensorView* same = slice(x, {0, 0}, {4, 3});
  TensorView* tail = slice(x, {0, 3}, {4, 6});
  for (TensorView* output : {y, head, same, tail}) f.fusion.addOutput(output);
  CHECK_EQ(modes_mapping(x->axis(1), y->getRootDomain()[1]), "EABP");
  CHECK_EQ(modes_mapping(x->axis(1), y->axis(0)), "");
  CHECK_EQ(modes_mapping(x->axis(1), tail->getRootDomain()[1]), "EABP");
  CHECK_EQ(modes_mapping(head->axis(1), same->axis(1)), "EABP");
  CHECK_EQ(modes_mapping(head->axis(1), tail->axis(1)), "");
  x->merge(0)->split(0, 6, /*inner_split=*/false);
  CHECK_EQ(modes_mapping(x->axis(0), y->axis(0)), "EABP");
}

TEST(id_model_carries_a_mapping_by_hand_through_equal_reshapes) {
  FusionFixture f;
  TensorView* x = f.declared_input({10, 20});
  TensorView* y = f.declared_input({10, 20});
  TensorView* a = reshape(x, {10, 20}, {20, 10})->split(0, 4);
  TensorView* b = reshape(y, {10, 20}, {20, -1})->split(0, 4);
  TensorView* other = reshape(y, {10, 20}, {50, 4});
  for (TensorView* output : {a, b, other}) f.fusion.addOutput(output);
  IdModel model(&f.fusion);
  ValGraph& exact = model.maybeBuildGraph(EXACT);
  const DisjointSets<Val*>& sets = exact.disjointValSets();
  exact.mapVals(x->axis(0), y->axis(0));
  CHECK(!sets.strictAreMapped(a->axis(0), b->axis(0)));
  exact.mapVals(x->axis(1), y->axis(1));
  CHECK(sets.strictAreMapped(a->axis(0), b->axis(0)) && sets.strictAreMapped(a->axis(2), b->axis(2)));
  CHECK(!sets.strictAreMapped(a->axis(2), other->axis(1)));
  CHECK(&model.maybeBuildGraph(EXACT) == &exact);
  CHECK(model.maybeBuildGraph(BROADCAST).disjointValSets().strictAreMapped(a->axis(0), b->axis(0)));

  CHECK_ERROR(exact.mapVals(x, y), "expected an axis of the fusion's inputs or live tensors, but got T0");
  CHECK_ERROR(exact.mapVals(x->axis(0), nullptr), "but got none");
  CHECK_ERROR(model.idGraph(LOOP), "has not been built");
  CHECK_ERROR(IdModel(nullptr), "expected a fusion");
}

TEST(id_model_checks_on_request) {
  FusionFixture f;
  TensorView* x = f.input({4, 4});
  f.fusion.addOutput(neg(x));
  const auto build = [&](bool allow_self_mapping, bool validate) {
    return error_of([&] { IdModel(&f.fusion, /*build_graphs=*/true, allow_self_mapping, validate); });
  };
  CHECK_EQ(build(false, true), "no error");
  f.fusion.addOutput(add(x, permute(x, {1, 0})));
  CHECK_EQ(build(true, true), "no error");
  CHECK_CONTAINS(build(false, false), "axes 0 and 1 of T0_Float[i{s0}, i{s1}] are mapped to each other");

  f.fusion.addOutput(add(x, f.declared_input({3, 4})));
  CHECK_EQ(build(true, false), "no error");
  CHECK_CONTAINS(build(true, true), "are mapped exactly, but differ in size");
}

}  // namespace
}  // namespace nvfuser::testing
