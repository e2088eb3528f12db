#include "target/target.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

#include "support/arithmetic.h"
#include "support/require.h"
#include "target/thresholds.h"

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

constexpr std::pair<std::string_view, Target> kModels[] = {
    {"T4", kKnown[0]},
    {"A100", kKnown[1]},
    {"A100-40GB", gpu(80, 108, 2048, 163, 1555)},
    {"A10", gpu(86, 72, 1536, 99, 600)},
    {"A10G", gpu(86, 80, 1536, 99, 600)},
    {"A40", kKnown[2]},
    {"L4", gpu(89, 58, 1536, 99, 300)},
    {"L40S", kKnown[3]},
    {"RTX-4090", gpu(89, 128, 1536, 99, 1008)},
    {"H100", kKnown[4]},
    {"H100-PCIe", gpu(90, 114, 2048, 227, 2039)},
    {"H200", gpu(90, 132, 2048, 227, 4800)},
    {"B200", kKnown[5]},
    {"RTX-5090", kKnown[6]},
};

}  // namespace

int64_t Target::blocks_per_sm_with(int64_t registers, int64_t threads) const {
  return std::clamp<int64_t>(std::min(registers_per_sm / registers, threads_per_sm) / threads, 1,
                             fitted::kMostBlocksPerSm);
}

bool Target::is_crowded_by(int64_t blocks, int64_t room) const {
  const int64_t needed = ceil_div(blocks, sm_count);
  return has_dependent_launch() && needed < room && room < 2 * needed;
}

int64_t Target::shared_bytes_for_each(int64_t blocks_per_sm) const {
  constexpr int64_t kReservedByDriver = 1024;
  return (shared_bytes_per_block + kReservedByDriver) / blocks_per_sm / kSharedGrain * kSharedGrain - kReservedByDriver;
}

Target Target::named(std::string_view name) {
  std::vector<std::string> names;
  for (const Target& target : kKnown) {
    if (names.emplace_back(fmt::format("sm_{}", target.architecture)) == name) return target;
  }
  const auto is_alike = [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); };
  for (const auto& [model, target] : kModels) {
    if (std::ranges::equal(names.emplace_back(model), name, is_alike)) return target;
  }
  fail("expected a target among {}, but got '{}'", fmt::join(names, ", "), name);
}

}  // namespace nvfuser
