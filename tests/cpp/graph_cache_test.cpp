#include "runtime/graph_cache.h"

#include <array>

#include "harness.h"

namespace nvfuser::testing {
namespace {

/// Counts what a loop over these numbered addresses captures and replays.
std::pair<int, int> captures_and_replays(int calls, const std::function<size_t(int)>& address_in) {
  static std::array<char, 4096> memory;
  GraphCache cache;
  int captures = 0;
  int replays = 0;
  for (int call = 0; call < calls; ++call) {
    const std::array addresses{memory.data(), &memory.at(address_in(call))};
    if (const GraphLauncher* graph = cache.find(addresses)) {
      (*graph)(addresses[1]);
    } else if (cache.is_worth_capturing(addresses)) {
      ++captures;
      cache.insert(addresses, [&replays, own = addresses[1]](void* asked) {
        CHECK(asked == own);
        ++replays;
      });
    }
  }
  return {captures, replays};
}

TEST(a_graph_is_captured_when_its_addresses_come_again) {
  CHECK(captures_and_replays(100, [](int) { return 1; }) == std::pair(1, 98));
  CHECK(captures_and_replays(100, [](int call) { return call % 2; }) == std::pair(2, 96));
  CHECK(captures_and_replays(100, [](int call) { return call; }) == std::pair(0, 0));
}

TEST(addresses_that_keep_moving_get_few_captures) {
  const int captures = captures_and_replays(2000, [](int call) { return call / 2; }).first;
  CHECK(6 < captures && captures < 40);
}

}  // namespace
}  // namespace nvfuser::testing
