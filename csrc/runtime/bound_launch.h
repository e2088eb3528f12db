#pragma once

#include "runtime/program.h"

namespace nvfuser {

/// A place in one of several numbered buffers. The offset is in bytes.
struct Place {
  int32_t buffer = 0;
  int64_t offset = 0;
};

/// A kernel with all its parameters but the addresses, so that it can be launched apart from its program.
class BoundLaunch {
 public:
  /// Its buffers are the program's slots. A member of a pool has a place in that pool's slot.
  BoundLaunch(const Program& program, const Program::Kernel& kernel, std::span<const Argument> arguments);

  /// There is one for each pointer that the kernel takes.
  std::vector<Place> places;

  /// A kernel that is split over the grid is launched several times.
  int64_t launches() const { return printed_.launch.launches; }
  void launch(std::span<char* const> buffers, Stream stream) const;

 private:
  std::shared_ptr<const CompiledKernel> compiled_;
  /// Each scalar among its parameters has its value in `fixed`.
  kir::PrintedKernel printed_;
};

}  // namespace nvfuser
