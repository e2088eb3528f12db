#pragma once

#include "emulator/abi.h"
#include "kernel/loop_ir.h"

namespace nvfuser::emulator {

/// What memory holds before a kernel writes it: NaN in every floating type.
constexpr unsigned char kPoison = 0xff;

/// Runs a launch with each thread as a fiber, in an order that `seed` shuffles, so that a missing barrier
/// shows. The blocks of a cluster are alive together; others take turns.
void run_grid(EmulatedKernel kernel, const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters,
              uint64_t seed);

}  // namespace nvfuser::emulator
