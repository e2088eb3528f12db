#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace nvfuser {

/// Times the work on one stream of a device, which must be active. The stream is not capturing.
class StreamTimer {
 public:
  virtual ~StreamTimer() = default;

  /// `sweep` needs this much memory.
  virtual int64_t sweep_bytes() const = 0;
  /// Pushes everything else out of the device's cache. It also keeps the stream busy for about this long, so that the
  /// host can queue what follows.
  virtual void sweep(void* memory, double seconds) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  /// Notes when the stream gets here.
  virtual void mark() = 0;
  /// Waits for the marks, and forgets them. Returns the seconds from the first to the second, from the third to the
  /// fourth, and so on.
  virtual std::vector<double> intervals() = 0;
};

std::unique_ptr<StreamTimer> gpu_timer(void* stream, int64_t bytes_per_second);

}  // namespace nvfuser
