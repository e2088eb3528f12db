#pragma once

#include <map>

#include "runtime/program.h"

namespace nvfuser {

/// Runs programs for one call's arguments only to time them. Each run gets fresh copies of the tensors that it writes,
/// so the caller's stay as they are, and indices are always those of the real call.
class Trials {
 public:
  Trials(std::span<const Argument> arguments, const Device& device, Stream stream, Host& host, StreamTimer& timer);

  /// The seconds that each program takes, from a cold cache. They run in turns, since a GPU's clock drifts, and those
  /// that are near the quickest run more often.
  std::vector<double> seconds_of(std::span<const Program> programs);

 private:
  /// Holds the elements from a tensor's first to its last, as aligned as those are.
  struct Copy {
    HostTensor memory;
    HostTensor tensor;
    int64_t bytes;
  };

  void copy_written(const Program& program);
  /// Returns how long the host took to queue it.
  double run(const Program& program, double head_start);
  std::vector<double> intervals();

  std::span<const Argument> originals_;
  std::vector<Argument> arguments_;
  const Device& device_;
  Stream stream_;
  Host& host_;
  StreamTimer& timer_;
  HostTensor swept_;
  std::map<Program::Slot, Copy> copies_;
};

}  // namespace nvfuser
