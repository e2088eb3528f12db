#include "runtime/kernel_text.h"

#include <algorithm>
#include <iostream>

#include "runtime/compile.h"
#include "runtime/stand_ins.h"

namespace nvfuser {
namespace {

bool is_scheduled(const TensorView* tensor) {
  const Domain& loop = tensor->getLoopDomain();
  return loop != tensor->getLogicalDomain() || tensor->hasRoot() || tensor->getComputeAtPosition() > 0 ||
         std::ranges::any_of(loop, [](const IterDomain* id) { return id->getParallelType() != ParallelType::Serial; });
}

}  // namespace

std::string kernel_text(const Fusion& fusion, const CompileParams& /*compile_params*/) {
  Options options = Options::from_environment();
  options.auto_schedule = std::ranges::none_of(fusion.allTvs(), is_scheduled);
  Program program;
  stand_in_arguments("printKernel", fusion, [&](std::span<const Argument> arguments) {
    program = draft(fusion, arguments, options, Target::named("sm_90"));
  });
  std::string text;
  for (const Program::Kernel& kernel : program.kernels) text += (text.empty() ? "" : "\n") + kernel.printed.text;
  return text;
}

void Fusion::printKernel(const CompileParams& compile_params) const {
  std::cout << kernel_text(*this, compile_params) << std::flush;
}

}  // namespace nvfuser
