#include "explain/dump.h"

#include <cstring>

#include "driver/nvrtc_compiler.h"
#include "explain/explain.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/paths.h"
#include "support/require.h"
#include "support/subprocess.h"

namespace nvfuser {
namespace {

namespace fs = std::filesystem;
using kir::Parameter;

std::string ptx_of(const std::string& source, int architecture) {
  std::string ptx;
  compile_cubin(source, architecture, DebugInfo::None, &ptx);
  return ptx;
}

std::string sass_of(const std::string& source, int architecture) {
  const TemporaryFolder folder;
  const fs::path cubin = folder.write("kernel.cubin", compile_cubin(source, architecture).image);
  std::vector<fs::path> places = {nvrtc_folder() / "../bin", "", "/usr/local/cuda/bin"};  // "" is the PATH
  if (const fs::path home = environment_path("CUDA_HOME"); !home.empty()) places.insert(places.begin(), home / "bin");
  std::string complaints;
  for (const fs::path& place : places) {
    const CommandResult result = run_command({place / "nvdisasm", "-c", cubin});
    if (result.succeeded) return result.text;
    complaints += result.text;
  }
  return complaints + "This dump needs nvdisasm: `pip install nvidia-cuda-nvdisasm`, or put one on the PATH.";
}

template <class T>
T read_as(const kir::ParameterBytes& given) {
  T value;
  std::memcpy(static_cast<void*>(&value), given.bytes.data(), sizeof value);
  return value;
}

std::string fixed_value(std::string_view declaration, const kir::ParameterBytes& bytes) {
  const auto is = [&](std::string_view type) { return declaration.starts_with(fmt::format("const {} ", type)); };
  if (is("Divisor")) return std::to_string(read_as<uint32_t>(bytes));
  if (is("float")) return fmt::format("{}", read_as<float>(bytes));
  if (is("double")) return fmt::format("{}", read_as<double>(bytes));
  if (is(typeInfo(DataType::ComplexFloat).cuda_name))
    return toString(std::complex<double>(read_as<std::complex<float>>(bytes)));
  if (is(typeInfo(DataType::ComplexDouble).cuda_name)) return toString(read_as<std::complex<double>>(bytes));
  return std::to_string(read_as<int64_t>(bytes));
}

std::string tensor_in(Program::Slot slot, const Program& program, std::span<const Argument> arguments) {
  if (slot >= program.argument_count) {
    const TensorLayout& layout = program.layouts[slot - program.argument_count];
    return fmt::format("buffer {}, {}{} with strides {}", slot - program.argument_count, layout.dtype, layout.sizes,
                       layout.strides);
  }
  const Argument& given = arguments[slot];
  return fmt::format("input {}, {}{} with strides {}", slot, given.dtype, given.sizes, given.strides);
}

/// Each parameter as the kernel declares it, one on a line, with what it is given.
std::string arguments_of(const Program::Kernel& kernel, const Program& program, std::span<const Argument> arguments) {
  const std::string& text = kernel.compiled->text;
  std::istringstream declarations(text.substr(text.find("(\n") + 2));
  std::string listing = kernel.printed.name;
  for (const Parameter& parameter : kernel.printed.parameters) {
    std::string declaration;
    std::getline(declarations >> std::ws, declaration);
    declaration.erase(declaration.find_last_of(",)"));
    listing += fmt::format("\n  {} = ", declaration);
    switch (parameter.kind) {
      case Parameter::Kind::Fixed:
        listing += fixed_value(declaration, parameter.fixed);
        break;
      case Parameter::Kind::Tensor:
        listing += tensor_in(static_cast<Program::Slot>(parameter.source), program, arguments);
        break;
      case Parameter::Kind::Scalar:
        listing += fmt::format("input {}", parameter.source);
        break;
      case Parameter::Kind::Workspace:
        listing += fmt::format("byte {} of the workspace", parameter.source);
        break;
      case Parameter::Kind::Launch:
        listing += fmt::format("0 to {}, in one launch each", kernel.printed.launch.launches - 1);
        break;
    }
  }
  return listing;
}

}  // namespace

void Dump::add(std::initializer_list<const char*> names, const std::function<std::string()>& text) {
  for (const char* name : names) {
    if (!wanted_.contains(name)) continue;
    text_ += fmt::format("==== {} ====\n{}\n", name, text());
    return;
  }
}

void Dump::finish(Program& program, std::span<const Argument> arguments, const Target& target) {
  add({"segmented_fusion", "scheduler_params", "launch_param", "ptxas_verbose", "segmenter_logging",
       "perf_debug_verbose"},
      [&] { return explain(program); });
  for (const Program::Kernel& kernel : program.kernels) {
    const CompiledKernel& compiled = *kernel.compiled;
    add({"cuda_kernel"}, [&] { return compiled.text; });
    add({"cuda_full"}, [&] { return compiled.source; });
    add({"ptx"}, [&] { return ptx_of(compiled.source, target.architecture); });
    add({"sass"}, [&] { return sass_of(compiled.source, target.architecture); });
    add({"kernel_args"}, [&] { return arguments_of(kernel, program, arguments); });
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
