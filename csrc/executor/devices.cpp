#include "executor/devices.h"

#include <atomic>

#include "support/require.h"

namespace nvfuser {
namespace {

/// It is never destroyed, as a GPU is not.
constinit std::atomic<Device*> stand_in = nullptr;

}  // namespace

Device& device_at(int index) {
  if (index == Host::kCpu) return emulator::device();
  Device* absent = stand_in.load(std::memory_order_acquire);
  return absent ? *absent : gpu(index);
}

void stand_in_for_gpus(const Target& target) {
  NVF_REQUIRE(!stand_in, "a process can stand in for only one kind of GPU");
  stand_in = new Device(0, target);
}

}  // namespace nvfuser
