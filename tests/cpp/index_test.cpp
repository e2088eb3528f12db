#include "harness.h"
#include "index/index_map.h"

namespace nvfuser::testing {
namespace {

const Index i = Index::counter("i", 1000);
const Index lane = Index::counter("lane", 4);

TEST(sums_collect_their_terms) {
  CHECK_EQ(i * 2 + lane + i * 3 + 1, lane + 1 + i * 5);
  CHECK_EQ(i + lane - i, lane);
  CHECK_EQ(i * 0, 0);
  CHECK_EQ(Index::counter("once", 1), 0);
  CHECK_EQ((i * 4 + lane + 2).to_string(), "i * 4 + lane + 2");
}

TEST(ranges_decide_digits) {
  CHECK_EQ(lane / 4, 0);
  CHECK_EQ(lane % 4, lane);
  CHECK_EQ((lane + 8) / 4, 2);
  CHECK_EQ(i % 1, 0);
}

TEST(lanes_come_out_of_digits) {
  CHECK_EQ((i * 4 + lane) / 4, i);
  CHECK_EQ((i * 4 + lane) % 4, lane);
  CHECK_EQ((i * 4 + lane) / 12, i / 3);
  CHECK_EQ((i * 4 + lane) % 12, i % 3 * 4 + lane);
}

TEST(a_digit_of_a_digit_is_one_digit) {
  CHECK_EQ(i / 2 / 3, i / 6);
  CHECK_EQ(i % 12 % 4, i % 4);
  CHECK_EQ(i % 12 / 4, digit(i, 4, 3));
  CHECK_EQ((i % 10 % 4).to_string(), "((i) % 10) % 4");
}

TEST(neighbouring_digits_rejoin) {
  CHECK_EQ(i / 7 * 7 + i % 7, i);
  CHECK_EQ(digit(i, 5, 3) * 5 + i % 5, i % 15);
  const Shape sizes{10, 20, 5};
  CHECK_EQ(offset_of(unflatten(i, sizes), row_major_strides(sizes)), i);
  CHECK(!offset_of(unflatten(i, sizes), Shape{128, 5, 1}).is_affine());
}

TEST(substitution_is_simultaneous) {
  const Index j = Index::counter("j", 1000);
  CHECK_EQ((i * 2 + j).substitute({{"i", j}, {"j", i}}), j * 2 + i);
}

TEST(dynamic_numbers_spread_except_for_plain_facts) {
  CHECK((Number::dynamic(6) * 2).is_dynamic);
  CHECK(!(Number(6) * 2).is_dynamic);
  CHECK(!(Number::dynamic(6) / 6).is_dynamic);
}

TEST(conditions_are_decided_where_ranges_allow) {
  CHECK(Condition::below(lane, 4).is_true());
  CHECK(Condition::at_least(lane, 4).is_false());
  CHECK(!Condition::always_tested({lane, 4}).is_true());
  CHECK(Condition::below(i, 10).substitute({{"i", lane}}).is_true());
  CHECK(!Condition::below(i * 4 + lane, 100).mentions("lane"));
  CHECK(Condition::below(i * 4 + lane, 101).mentions("lane"));
}

TEST(vectors_are_as_wide_as_offsets_and_buffers_allow) {
  CHECK_EQ(vector_width(i * 4 + lane, "lane", 4, 4), 4);
  CHECK_EQ(vector_width(i * 4 + lane, "lane", 4, 2), 2);
  CHECK_EQ(vector_width(i * 6 + lane, "lane", 4, 4), 2);
  CHECK_EQ(vector_width(i * 4 + lane + 1, "lane", 4, 4), 1);
  CHECK_EQ(vector_width(i * 8 + lane * 2, "lane", 4, 4), 1);
}

}  // namespace
}  // namespace nvfuser::testing
