#include "support/small_vector.h"

#include <vector>

#include "harness.h"

namespace nvfuser::testing {
namespace {

using Counted = SmallVector<std::shared_ptr<int>, 2>;

std::vector<int> values_of(const Counted& elements) {
  std::vector<int> values;
  for (const std::shared_ptr<int>& element : elements) values.push_back(*element);
  return values;
}

TEST(small_vectors_of_any_two_sizes_are_copied_and_moved_without_leaks) {
  const std::vector all{std::make_shared<int>(0), std::make_shared<int>(1), std::make_shared<int>(2),
                        std::make_shared<int>(3), std::make_shared<int>(4)};
  const auto first = [&](size_t count) {
    Counted made;
    for (size_t i = 0; i < count; ++i) made.push_back(all[i]);
    return made;
  };
  for (size_t from = 0; from <= all.size(); ++from) {
    for (size_t to = 0; to <= all.size(); ++to) {
      const Counted source = first(from);
      Counted copied = first(to);
      Counted moved = first(to);
      copied = source;
      moved = Counted(source);
      CHECK_EQ(copied.size(), from);
      CHECK(values_of(copied) == values_of(source) && values_of(moved) == values_of(source));
    }
  }
  Counted shortened = first(5);
  shortened.erase(shortened.begin() + 1, shortened.begin() + 3);
  CHECK(values_of(shortened) == (std::vector{0, 3, 4}));
  shortened.clear();
  for (const std::shared_ptr<int>& element : all) CHECK_EQ(element.use_count(), 1);
}

}  // namespace
}  // namespace nvfuser::testing
