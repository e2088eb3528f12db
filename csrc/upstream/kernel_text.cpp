#include "upstream/kernel_text.h"

#include <iostream>

#include "compiler/pipeline.h"
#include "upstream/applied_schedule.h"
#include "upstream/example_inputs.h"

namespace nvfuser {

std::string kernel_text(const Fusion& fusion, const CompileParams& compile_params) {
  Options options = Options::from_environment();
  options.compile_params = compile_params;
  if (is_scheduled(fusion)) options = options_as_scheduled(fusion, options);
  Draft made;
  example_arguments("printKernel", fusion, [&](std::span<const Argument> arguments) {
    made = draft(fusion, arguments, options, Target::usual());
  });
  std::string text;
  for (const Draft::Step& step : made.steps) {
    if (step.kernel) text += (text.empty() ? "" : "\n") + step.kernel->printed.text;
  }
  return text;
}

void Fusion::printKernel(const CompileParams& compile_params) const {
  std::cout << kernel_text(*this, compile_params) << std::flush;
}

}  // namespace nvfuser
