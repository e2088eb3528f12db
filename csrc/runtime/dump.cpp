#include "runtime/dump.h"

#include "ir/require.h"
#include "runtime/files.h"

namespace nvfuser {

void Dump::add(std::initializer_list<const char*> names, const std::function<std::string()>& text) {
  for (const char* name : names) {
    if (!wanted_.contains(name)) continue;
    text_ += fmt::format("==== {} ====\n{}\n", name, text());
    return;
  }
}

void Dump::finish(Program& program) {
  add({"segmented_fusion", "scheduler_params", "launch_param", "ptxas_verbose"}, [&] { return program.to_string(); });
  for (const Program::Kernel& kernel : program.kernels) {
    const CompiledKernel& compiled = *kernel.compiled;
    add({"cuda_kernel"}, [&] { return compiled.text; });
    add({"cuda_full"}, [&] { return compiled.source; });
    add({"cuda_to_file"}, [&] {
      const std::string path =
          fmt::format("{}_{:016x}.cu", kernel.printed.name, std::hash<std::string>()(compiled.text));
      NVF_REQUIRE(write_file(path, compiled.source), "cuda_to_file: cannot write {} in the current folder", path);
      return path;
    });
  }
  program.dump_text = std::move(text_);
}

}  // namespace nvfuser
