#include "index/traced.h"

#include "harness.h"

namespace nvfuser::testing {
namespace {

using Inputs = std::vector<int64_t>;

TEST(a_trace_replays_arithmetic_while_comparisons_come_out_alike) {
  Traced::Result tiles;
  const Trace trace = Trace::record(Inputs{1000, 8}, [&](std::span<const Traced> given) {
    if (given[0] % 4 == 0) tiles = ceil_div(given[0], larger(given[1], 16)).as_result();
  });
  CHECK_EQ(tiles.value, 63);
  CHECK_EQ(trace.replay(Inputs{2000, 100}).value_or(Inputs()).at(tiles.step), 20);
  CHECK(!trace.replay(Inputs{1001, 8}));
}

TEST(a_plain_integer_pins_what_it_was_made_of) {
  const Trace trace = Trace::record(Inputs{12}, [](std::span<const Traced> given) {
    const int64_t common = gcd(given[0], 8);
    CHECK_EQ(common, 4);
  });
  CHECK(trace.replay(Inputs{20}).has_value());
  CHECK(!trace.replay(Inputs{16}));
}

TEST(a_replay_stops_ahead_of_a_division_that_was_guarded) {
  const Trace trace = Trace::record(Inputs{12, 3}, [](std::span<const Traced> given) {
    if (given[1] != 0) CHECK(given[0] / given[1] > 1);
  });
  CHECK(!trace.replay(Inputs{12, 0}));
}

}  // namespace
}  // namespace nvfuser::testing
