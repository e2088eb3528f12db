#include "driver/host.h"

#include "graph/arguments.h"
#include "support/require.h"

namespace nvfuser {

static_assert(Host::kCpu == Argument::kCpu);

std::vector<HostTensor> Host::call_library(const std::string& name, const std::vector<LibraryOperand>& /*operands*/,
                                           const std::vector<TensorLayout>& /*results*/) {
  fail("{} is left to the host framework, but this host has no library", name);
}

GeneratorState Host::reserve_random_draws(int /*device*/, int64_t /*draws*/) {
  fail("this host has no random generator; give each random op a seed and an offset");
}

void Host::log(LogLevel level, const std::string& message) {
  // It avoids fmt::print, which throws if stderr is a file on a full disk.
  if (level == LogLevel::Warning) static_cast<void>(std::fputs(("nvfuser: " + message + '\n').c_str(), stderr));
}

}  // namespace nvfuser
