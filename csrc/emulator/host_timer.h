#pragma once

#include <cstring>

#include "driver/stream_timer.h"
#include "support/clock.h"

namespace nvfuser::emulator {

/// An emulated kernel has finished when its launch returns, so the host's clock times it.
class HostTimer final : public StreamTimer {
 public:
  int64_t sweep_bytes() const override { return 0; }
  void sweep(void* /*memory*/, double /*seconds*/) override {}
  void copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  void mark() override { marks_.push_back(Period::now()); }

  std::vector<double> intervals() override {
    std::vector<double> seconds;
    for (size_t end = 1; end < marks_.size(); end += 2) seconds.push_back(marks_[end] - marks_[end - 1]);
    marks_.clear();
    return seconds;
  }

 private:
  std::vector<double> marks_;
};

}  // namespace nvfuser::emulator
