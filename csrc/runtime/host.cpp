#include "runtime/host.h"

#include "ir/require.h"

namespace nvfuser {

std::vector<HostTensor> Host::call_library(const std::string& name, std::span<const Argument> /*operands*/,
                                           std::span<const TensorLayout> /*results*/) {
  fail("{} is left to the host framework, but this host has no library", name);
}

std::vector<HostTensor> Host::reserve_random_draws(int /*device*/, int64_t /*draws*/,
                                                   std::vector<Argument>& /*arguments*/) {
  fail("this host has no random generator; give each random op a seed and an offset");
}

}  // namespace nvfuser
