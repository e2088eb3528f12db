#include "compiler/compile.h"

#include "compiler/pipeline.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Returns whether any kernel spilled, and could have more registers.
bool learn_from_spills(const Program& program, int64_t most_registers, Lessons& lessons) {
  bool has_learnt = false;
  for (size_t i = 0; i < std::min(program.kernels.size(), lessons.for_each_kernel.size()); ++i) {
    const Binary& binary = program.kernels[i].compiled->binary;
    if (binary.spill_bytes == 0 || binary.registers >= most_registers) continue;
    // The number of blocks that keep column totals is part of the graph, and must match how many the GPU holds at once.
    if (program.kernels[i].kind.value_or(KernelKind()).family == Family::InnerOuterReduction &&
        !lessons.for_all.totals_are_crowded) {
      lessons.for_all.totals_are_crowded = true;
      lessons.for_each_kernel.clear();
      return true;
    }
    lessons.for_each_kernel[i].registers =
        std::min(round_up(binary.registers + binary.spill_bytes / 4 + 1, 8), most_registers);
    has_learnt = true;
  }
  return has_learnt;
}

void check_grids(const Program& program) {
  for (const Program::Kernel& kernel : program.kernels) {
    const auto [x, y, z] = kernel.printed.launch.grid;
    NVF_REQUIRE(
        x <= INT32_MAX && std::max(y, z) <= kMostGridY,
        "the tensors are too large: a kernel would need a grid of {} x {} x {} blocks, but the most is {} x {} x {}", x,
        y, z, INT32_MAX, kMostGridY, kMostGridY);
  }
}

void check_shared_memory(const Fusion& fusion, const Program& program) {
  const int64_t expected = fusion.expectedDynamicSmemBytes();
  for (const Program::Kernel& kernel : program.kernels) {
    NVF_REQUIRE(expected < 0 || kernel.printed.shared_bytes == expected,
                "expectedDynamicSmemBytes is {}, but the kernel {} takes {} bytes of dynamic shared memory", expected,
                kernel.printed.name, kernel.printed.shared_bytes);
  }
}

}  // namespace

Program compile(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, Device& device,
                Stream stream, Host& host) {
  constexpr int kMostAttempts = 4;
  const Target target = options.target.value_or(device.target_of(stream));
  const double start = Period::now();
  Lessons lessons{options.hints};
  for (int attempt = 1;; ++attempt) {
    Dump dump(options.dump);
    dump.add({"fusion_ir_original", "fusion_ir_math"}, [&] { return fusion.toString(); });
    Program program = lower_fusion(fusion, arguments, options, target, lessons, dump);
    check_grids(program);
    program.load_kernels(device, host, options.debug_info());
    // Unoptimised code spills whatever the plan.
    const bool may_replan = attempt < kMostAttempts && !options.kernel_debug;
    if (may_replan && learn_from_spills(program, options.compile_params.maxrregcount, lessons)) continue;
    check_shared_memory(fusion, program);
    program.bytes_per_second = target.bytes_per_second;
    program.compiling = {start, Period::now()};
    dump.finish(program, arguments, target);
    return program;
  }
}

Program draft(const Fusion& fusion, std::span<const Argument> arguments, const Options& options, const Target& target) {
  Lessons lessons{options.hints};
  Dump dump(options.dump);
  return lower_fusion(fusion, arguments, options, target, lessons, dump);
}

}  // namespace nvfuser
