#include "target/target.h"

#include <string>
#include <vector>

#include "support/require.h"

namespace nvfuser {
namespace {

constexpr Target gpu(int architecture, int64_t sms, int64_t threads, int64_t shared_kib, int64_t gigabytes_per_second) {
  return {.architecture = architecture,
          .sm_count = sms,
          .threads_per_sm = threads,
          .shared_bytes_per_block = shared_kib << 10,
          .cluster_size = architecture >= 90 ? 8 : 1,
          .bytes_per_second = gigabytes_per_second * 1'000'000'000};
}

constexpr Target kKnown[] = {
    gpu(75, 40, 1024, 64, 320),      // T4
    gpu(80, 108, 2048, 163, 2039),   // A100 80GB
    gpu(86, 84, 1536, 99, 696),      // A40
    gpu(89, 142, 1536, 99, 864),     // L40S
    gpu(90, 132, 2048, 227, 3350),   // H100
    gpu(100, 148, 2048, 227, 8000),  // B200
    gpu(120, 170, 1536, 99, 1792),   // RTX 5090
};

}  // namespace

Target Target::named(std::string_view name) {
  std::vector<std::string> names;
  for (const Target& target : kKnown) {
    if (names.emplace_back(fmt::format("sm_{}", target.architecture)) == name) return target;
  }
  fail("expected a target among {}, but got '{}'", fmt::join(names, ", "), name);
}

}  // namespace nvfuser
