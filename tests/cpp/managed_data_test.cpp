#include <array>
#include <forward_list>
#include <queue>
#include <set>
#include <span>
#include <stack>

#include "fusion_fixture.h"
#include "harness.h"

namespace nvfuser::testing {
namespace {

TEST(managed_data_is_found_by_index_or_key) {
  Fusion fusion;
  CHECK(fusion.manage(7) == 0 && fusion.manage(std::string("text")) == 1);
  fusion.manage("scale", 0.5);
  fusion.manage("scale", 2.0);
  fusion.getManaged<int>(0) += 1;
  CHECK(fusion.getManaged<int>(0) == 8 && fusion.getManaged<double>("scale") == 2.0);
  CHECK(fusion.getManagedSafe<std::string>(1) == "text");
  CHECK(!fusion.getManagedSafe<int>(1) && !fusion.getManagedSafe<int>(2) && !fusion.getManagedSafe<int>("absent"));
  CHECK_ERROR(fusion.getManaged<int>("scale"), "the data at key \"scale\" is not of the type");

  fusion.stopManaging(0);
  fusion.stopManaging("scale");
  CHECK(!fusion.hasManaged(0) && !fusion.hasManaged("scale") && fusion.hasManaged(1));
  CHECK_ERROR(fusion.getManaged<int>(0), "no data at index 0");
  CHECK_ERROR(fusion.manage(1, Fusion::CloneFn()), "got an empty one");
  Fusion copy = fusion;
  CHECK(copy.manage(9) == 2 && copy.getManaged<std::string>(1) == "text");
}

TEST(managed_nodes_follow_a_copy_through_containers) {
  using Nested = std::map<Val*, std::vector<std::pair<const TensorView*, int>>>;
  using Mixed = std::tuple<std::optional<Expr*>, std::set<Val*>, std::array<Val*, 2>, const char*>;
  FusionFixture f;
  TensorView* x = f.input({4});
  TensorView* y = neg(x);
  const char* label = "label";
  f.fusion.manage(y);
  f.fusion.manage("nested", Nested{{x, {{y, 3}}}});
  f.fusion.manage("mixed", Mixed{y->definition(), {x, y}, {y, nullptr}, label});

  Fusion copy;
  const IrCloner cloner = Fusion::copy(&f.fusion, &copy);
  TensorView* new_x = cloner.clone(x);
  TensorView* new_y = cloner.clone(y);
  const Fusion moved = std::move(copy);
  CHECK(moved.getManaged<TensorView*>(0) == new_y && new_y != y && f.fusion.getManaged<TensorView*>(0) == y);
  CHECK(moved.getManaged<Nested>("nested") == Nested{{new_x, {{new_y, 3}}}});
  CHECK(moved.getManaged<Mixed>("mixed") == Mixed{new_y->definition(), {new_x, new_y}, {new_y, nullptr}, label});
}

TEST(managed_nodes_follow_a_copy_through_adaptors_variants_and_sets) {
  using Either = std::variant<int, Val*>;
  FusionFixture f;
  Val* x = f.input({4});
  Val* y = f.input({4});
  DisjointSets<Val*> sets;
  sets.mapEntries(x, y);
  f.fusion.manage("list", std::forward_list{x, y});
  f.fusion.manage("queue", std::queue<Val*>({x, y}));
  f.fusion.manage("stack", std::stack<Val*>({x, y}));
  f.fusion.manage("heap", std::priority_queue(std::less<>(), std::vector{std::pair(1, x), std::pair(2, y)}));
  f.fusion.manage("either", std::vector<Either>{3, x});
  f.fusion.manage("sets", sets);

  const Fusion copy = f.fusion;
  x = copy.inputs()[0];
  y = copy.inputs()[1];
  CHECK(copy.getManaged<std::forward_list<Val*>>("list") == std::forward_list{x, y});
  CHECK(copy.getManaged<std::queue<Val*>>("queue").front() == x);
  CHECK(copy.getManaged<std::stack<Val*>>("stack").top() == y);
  using Ranked = std::pair<int, Val*>;
  CHECK(copy.getManaged<std::priority_queue<Ranked, std::vector<Ranked>, std::less<>>>("heap").top().second == y);
  CHECK(copy.getManaged<std::vector<Either>>("either") == std::vector<Either>{3, x});
  CHECK(copy.getManaged<DisjointSets<Val*>>("sets").strictAreMapped(x, y));
}

// What keeps the other templates of nodes from compiling.
static_assert(detail::kNamesNodes<std::shared_ptr<const std::vector<TensorView*>>>);
static_assert(detail::kNamesNodes<std::span<const Val* const>>);
static_assert(!detail::kNamesNodes<std::shared_ptr<std::vector<int*>>>);

TEST(a_managed_any_is_what_it_holds) {
  FusionFixture f;
  TensorView* x = f.input({4});
  f.fusion.manage("number", std::any(3));
  const size_t index = f.fusion.manage(std::any(x));
  const Fusion copy = f.fusion;
  CHECK(copy.getManaged<int>("number") == 3 && copy.getManaged<TensorView*>(index) == copy.inputs()[0]);
  f.fusion.manage("hidden", std::any(std::vector{x}));
  CHECK_ERROR(Fusion{f.fusion}, "a std::any hides the nodes in its std::vector<nvfuser::TensorView*");
}

TEST(a_clone_function_sees_the_fusion_that_is_made) {
  FusionFixture f;
  TensorView* x = f.input({4});
  const Fusion* seen = nullptr;
  f.fusion.manage(0, [&](IrCloner& cloner, std::any data) {
    seen = cloner.clone(x)->fusion();
    return data;
  });
  const Fusion constructed = f.fusion;
  CHECK(seen == &constructed);
  Fusion assigned;
  assigned = f.fusion;
  CHECK(seen == &assigned);
}

TEST(a_clone_function_serves_every_later_copy) {
  struct Note {
    Val* subject;
    int generation;
  };
  const auto clone = [](IrCloner& cloner, const std::any& data) -> std::any {
    const Note note = std::any_cast<Note>(data);
    return Note{cloner.clone(note.subject), note.generation + 1};
  };
  FusionFixture f;
  TensorView* x = f.input({4});
  const size_t index = f.fusion.manage(Note{x, 0}, clone);
  f.fusion.manage("note", Note{x, 10}, clone);
  const Fusion child = f.fusion;
  Fusion grandchild = child;
  CHECK(grandchild.getManaged<Note>(index).generation == 2 && grandchild.getManaged<Note>("note").generation == 12);
  CHECK(grandchild.getManaged<Note>(index).subject == grandchild.inputs()[0]);

  grandchild.manage(x);
  CHECK_ERROR(Fusion::copy(&grandchild, &f.fusion), "not of the fusion that was copied");
  CHECK(f.fusion.inputs()[0] == x);
}

}  // namespace
}  // namespace nvfuser::testing
