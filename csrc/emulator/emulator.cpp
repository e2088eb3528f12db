#include "emulator/emulator.h"

#include <algorithm>
#include <cstring>

#include "emulator/host_timer.h"
#include "emulator/scheduler.h"
#include "graph/arguments.h"
#include "support/environment.h"
#include "support/files.h"
#include "support/paths.h"
#include "support/shared_library.h"
#include "support/stats.h"
#include "support/subprocess.h"

namespace nvfuser::emulator {
namespace {

namespace fs = std::filesystem;

constexpr char kPrelude[] = {
#include "emulator_prelude.inc"
    0};

std::vector<std::string> compiler_command(DebugInfo debug) {
  std::vector<std::string> command;
  std::istringstream words(environment("CXX"));  // such as "ccache g++"
  for (std::string word; words >> word;) command.push_back(with_home_expanded(word, "CXX"));
  if (command.empty()) command.emplace_back("c++");
  command.insert(command.end(), {"-std=c++17", debug == DebugInfo::Full ? "-O0" : "-O1", "-w", "-pipe", "-shared",
                                 "-fPIC", "-ffp-contract=off", "-fno-exceptions"});
  if (debug != DebugInfo::None) command.emplace_back("-g");
  if (dlsym(RTLD_DEFAULT, "__asan_init")) {
    command.insert(command.end(), {"-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"});
  } else {
    command.emplace_back("-nostdlib");  // halves the time; the process has libm already
  }
  return command;
}

Binary compile(std::vector<std::string> command, const Source& source, bool keeps_files) {
  const TemporaryFolder folder;
  const std::string text = fmt::format("{}\n{}\nHOST_ENTRY({})\n", kPrelude, source.text, source.name);
  const fs::path file = keeps_files ? keep_for_debugging(text, ".cpp") : folder.write("kernel.cpp", text);
  command.insert(command.end(), {file, "-o", folder / "kernel.so"});
  ++stats().emulator_compiles;
  const CommandResult result = run_command(command);
  NVF_REQUIRE(!result.error, "the emulator needs a C++ compiler, but could not run '{}' ({}); install one or set CXX",
              command[0], result.error.message());
  if (!result.succeeded)
    throw CompileError(fmt::format("the emulator could not compile a kernel:\n{}\n{}", result.text, source.text));
  Binary binary{read_file(folder / "kernel.so")};
  if (keeps_files) binary.file = keep_for_debugging(binary.image, ".so");
  return binary;
}

/// Refuses what cuTensorMapEncodeTiled would.
void encode_tensor_map(const TensorMap& map, void* first_element, EncodedTensorMap& encoded) {
  const int64_t row_bytes = map.dimensions.at(0).box * map.element_bytes;
  NVF_ENSURE(reinterpret_cast<uintptr_t>(first_element) % 16 == 0 && map.dimensions.size() <= 5 && row_bytes % 16 == 0);
  NVF_ENSURE(map.swizzle_bytes == 0 || (row_bytes == map.swizzle_bytes && 128 % row_bytes == 0 && row_bytes >= 32));
  EmulatedTensorMap readable{.address = static_cast<char*>(first_element),
                             .rank = static_cast<int16_t>(map.dimensions.size()),
                             .swizzle_mask = static_cast<int16_t>(std::max<int64_t>(map.swizzle_bytes / 16 - 1, 0))};
  for (size_t axis = 0; const auto& [size, stride, box, step] : map.dimensions) {
    NVF_ENSURE(0 < size && size <= int64_t{1} << 32 && 0 < box && box <= 256 && 0 < step && step <= 8);
    NVF_ENSURE(axis == 0 ? step == 1 : stride % 16 == 0 && 0 < stride && stride < int64_t{1} << 40);
    readable.sizes[axis] = size;
    readable.strides[axis] = axis == 0 ? map.element_bytes : stride;
    readable.counts[axis] = static_cast<int16_t>(ceil_div(box, step));
    readable.steps[axis++] = static_cast<int16_t>(step);
  }
  static_assert(sizeof readable <= sizeof encoded);
  std::memcpy(&encoded, &readable, sizeof readable);
}

class Emulator final : public Device {
 public:
  Emulator() : Device(Argument::kCpu, Target::usual()) {}

  std::unique_ptr<StreamTimer> timer(Stream /*stream*/) const override { return std::make_unique<HostTimer>(); }

  void on_allocation(void* data, const TensorLayout& layout) const override {
    const int64_t bytes = product(layout.sizes) * dataTypeSize(layout.dtype);
    if (bytes > 0) std::memset(data, kPoison, bytes);
  }

 private:
  Compiler compiler(DebugInfo debug) const override {
    const std::vector<std::string> command = compiler_command(debug);
    const bool keeps_files = debug != DebugInfo::None;
    const size_t prelude = std::hash<std::string_view>()(kPrelude);
    return {[=] { return keeps_files ? "" : fmt::format("{} {:x}", fmt::join(command, " "), prelude); },
            [=](const Source& source, const IsAbandoned& /*is_abandoned*/) {
              return compile(command, source, keeps_files);
            }};
  }

  TensorMapEncoder tensor_map_encoder() const override { return encode_tensor_map; }

  Launcher load(const std::string& /*name*/, const Binary& binary) const override {
    const TemporaryFolder folder;
    const fs::path file = binary.file.empty() ? folder.write("kernel.so", binary.image) : binary.file;
    void* opened = dlopen(file.c_str(), RTLD_NOW);
    NVF_REQUIRE(opened, "the emulator could not load a kernel: {}", loader_error());
    const std::shared_ptr<void> library(opened, dlclose);
    EmulatedKernel kernel = nullptr;
    resolve(opened, "an emulated kernel", "emulated_kernel", kernel);
    return
        [library, kernel](const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters, Stream /*stream*/) {
          run_grid(kernel, shape, shared_bytes, parameters, stats().kernel_launches);
        };
  }
};

}  // namespace

Device& device() {
  static Emulator emulator;
  return emulator;
}

}  // namespace nvfuser::emulator
