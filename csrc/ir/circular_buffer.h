#pragma once

#include <optional>
#include <utility>
#include <variant>

#include "ir/type.h"

namespace nvfuser {

/// The threads that read a ring also fill it, some trips ahead.
struct Pipelined {
  /// It is accepted, and has no effect: a ring that TMA fills is always guarded by mbarriers.
  bool uses_mbarrier_for_war = false;

  Pipelined() = default;
  explicit Pipelined(bool uses_mbarrier) : uses_mbarrier_for_war(uses_mbarrier) {}
  bool operator==(const Pipelined& /*other*/) const { return true; }
};

/// The block grows by a warpgroup along `on`, which does nothing but fill rings.
struct WarpSpecialized {
  ParallelType on = ParallelType::Serial;
  /// The registers of each thread that loads, and of each that computes.
  std::optional<std::pair<int64_t, int64_t>> num_registers;

  WarpSpecialized() = default;
  explicit WarpSpecialized(ParallelType type, std::optional<std::pair<int64_t, int64_t>> registers = std::nullopt)
      : on(type), num_registers(std::move(registers)) {}
  bool operator==(const WarpSpecialized& other) const { return on == other.on && num_registers == other.num_registers; }
};

using CircularBufferType = std::variant<Pipelined, WarpSpecialized>;

struct CircularBufferOptions {
  CircularBufferType type;
  /// The slots of the ring, or 0 if there is none.
  int64_t stage = 0;
  /// By how many trips the loads may lead the reads.
  int64_t prefetch = 0;

  bool isEnable() const { return stage > 1; }
  bool operator==(const CircularBufferOptions& other) const {
    return type == other.type && stage == other.stage && prefetch == other.prefetch;
  }
};

}  // namespace nvfuser
