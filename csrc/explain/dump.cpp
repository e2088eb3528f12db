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

constexpr std::pair<const char*, Dump::Stage> kNames[] = {
    {"fusion_ir_original", Dump::Stage::Fusion},
    {"fusion_ir_math", Dump::Stage::Fusion},
    {"fusion_ir", Dump::Stage::Graph},
    {"kernel_ir", Dump::Stage::LoopIr},
    {"segmented_fusion", Dump::Stage::Explanation},
    {"scheduler_params", Dump::Stage::Explanation},
    {"launch_param", Dump::Stage::Explanation},
    {"ptxas_verbose", Dump::Stage::Explanation},
    {"segmenter_logging", Dump::Stage::Explanation},
    {"perf_debug_verbose", Dump::Stage::Explanation},
    {"cuda_kernel", Dump::Stage::Kernel},
    {"cuda_full", Dump::Stage::FullSource},
    {"ptx", Dump::Stage::Ptx},
    {"sass", Dump::Stage::Sass},
    {"kernel_args", Dump::Stage::Arguments},
    {"cuda_to_file", Dump::Stage::SourceFile},
};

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

std::string fixed_value(const Parameter& parameter) {
  const kir::ParameterBytes& bytes = parameter.fixed;
  switch (parameter.dtype) {
    case DataType::Int32:
      return std::to_string(read_as<int32_t>(bytes));
    case DataType::Float:
      return fmt::format("{}", read_as<float>(bytes));
    case DataType::Double:
      return fmt::format("{}", read_as<double>(bytes));
    case DataType::ComplexFloat:
      return toString(std::complex<double>(read_as<std::complex<float>>(bytes)));
    case DataType::ComplexDouble:
      return toString(read_as<std::complex<double>>(bytes));
    default:
      return std::to_string(read_as<int64_t>(bytes));
  }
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
  std::string listing = kernel.printed.name;
  for (const Parameter& parameter : kernel.printed.parameters) {
    listing += fmt::format("\n  {} = ", parameter.declaration);
    switch (parameter.kind) {
      case Parameter::Kind::Fixed:
        listing += fixed_value(parameter);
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

std::vector<std::string_view> Dump::names() {
  std::vector<std::string_view> all;
  for (const auto& [name, stage] : kNames) all.emplace_back(name);
  return all;
}

const char* Dump::name_for(Stage stage) const {
  for (const auto& [name, named] : kNames) {
    if (named == stage && wanted_.contains(name)) return name;
  }
  return nullptr;
}

void Dump::add(Stage stage, const std::function<std::string()>& text) {
  if (const char* name = name_for(stage)) text_ += fmt::format("==== {} ====\n{}\n", name, text());
}

void Dump::finish(Program& program, std::span<const Argument> arguments, const Target& target) {
  add(Stage::Explanation, [&] { return explain(program); });
  for (const Program::Kernel& kernel : program.kernels) {
    const CompiledKernel& compiled = *kernel.compiled;
    add(Stage::Kernel, [&] { return compiled.text; });
    add(Stage::FullSource, [&] { return compiled.source; });
    add(Stage::Ptx, [&] { return ptx_of(compiled.source, target.architecture); });
    add(Stage::Sass, [&] { return sass_of(compiled.source, target.architecture); });
    add(Stage::Arguments, [&] { return arguments_of(kernel, program, arguments); });
    add(Stage::SourceFile, [&] {
      const std::string path =
          fmt::format("{}_{:016x}.cu", kernel.printed.name, std::hash<std::string>()(compiled.text));
      NVF_REQUIRE(write_file(path, compiled.source), "cuda_to_file: cannot write {} in the current folder", path);
      return path;
    });
  }
  program.dump_text = std::move(text_);
}

}  // namespace nvfuser
