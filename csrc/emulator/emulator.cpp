#include "emulator/emulator.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "emulator/scheduler.h"
#include "passes/arguments.h"
#include "runtime/files.h"
#include "runtime/options.h"
#include "runtime/shared_library.h"
#include "runtime/stats.h"

namespace nvfuser::emulator {
namespace {

namespace fs = std::filesystem;

constexpr char kPrelude[] = {
#include "emulator_prelude.inc"
    0};

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "nvfuser-XXXXXX";
    NVF_REQUIRE(mkdtemp(pattern.data()), "the emulator cannot make the folder {}", pattern);
    path_ = pattern;
  }
  ~TemporaryFolder() {
    // Not remove_all: in a program that links torch 2.11, that name binds to a copy in libtorch that crashes.
    std::error_code ended;
    std::error_code ignored;
    for (fs::directory_iterator file(path_, ended); !ended && file != fs::end(file); file.increment(ended))
      fs::remove(file->path(), ignored);
    fs::remove(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  fs::path operator/(const char* name) const { return path_ / name; }

  fs::path write(const char* name, std::string_view contents) const {
    NVF_REQUIRE(write_file(path_ / name, contents), "the emulator cannot write to {}", path_.string());
    return path_ / name;
  }

 private:
  fs::path path_;
};

std::vector<std::string> compiler_command() {
  std::vector<std::string> command;
  std::istringstream words(environment("CXX"));  // such as "ccache g++"
  for (std::string word; words >> word;) command.push_back(word);
  if (command.empty()) command.emplace_back("c++");
  command.insert(command.end(),
                 {"-std=c++17", "-O1", "-w", "-pipe", "-shared", "-fPIC", "-ffp-contract=off", "-fno-exceptions"});
  if (dlsym(RTLD_DEFAULT, "__asan_init")) {
    command.insert(command.end(), {"-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"});
  } else {
    command.emplace_back("-nostdlib");  // halves the time; the process has libm already
  }
  return command;
}

/// Returns whether it succeeded. No shell is involved.
bool run_command(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    if (!std::string_view(*variable).starts_with("LD_PRELOAD=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  NVF_REQUIRE(error == 0, "the emulator needs a C++ compiler, but could not run '{}' ({}); install one or set CXX",
              command[0], std::generic_category().message(error));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

class Emulator final : public Device {
 public:
  Emulator() : Device(Argument::kCpu, Target::named("sm_90")) {}

  void on_allocation(void* data, const TensorLayout& layout) const override {
    const int64_t bytes = product(layout.sizes) * dataTypeSize(layout.dtype);
    if (bytes > 0) std::memset(data, kPoison, bytes);
  }

 private:
  std::string toolchain() const override {
    return fmt::format("{} {:x}", fmt::join(compiler_command(), " "), std::hash<std::string_view>()(kPrelude));
  }

  Binary compile(const std::string& name, const std::string& source) const override {
    const TemporaryFolder folder;
    const fs::path file = folder.write("kernel.cpp", fmt::format("{}\n{}\nTWIN_ENTRY({})\n", kPrelude, source, name));
    std::vector<std::string> command = compiler_command();
    command.insert(command.end(), {file, "-o", folder / "kernel.so"});
    ++stats().emulator_compiles;
    NVF_REQUIRE(run_command(command, folder / "log"), "the emulator could not compile a kernel:\n{}\n{}",
                read_file(folder / "log"), source);
    return {read_file(folder / "kernel.so")};
  }

  Launcher load(const std::string& /*name*/, const Binary& binary) const override {
    const TemporaryFolder folder;
    void* opened = dlopen(folder.write("kernel.so", binary.image).c_str(), RTLD_NOW);
    NVF_REQUIRE(opened, "the emulator could not load a kernel: {}", loader_error());
    const std::shared_ptr<void> library(opened, dlclose);
    EmulatedKernel kernel = nullptr;
    resolve(opened, "an emulated kernel", "emulated_kernel", kernel);
    return [library, kernel](const kir::LaunchShape& shape, int64_t shared_bytes, void** parameters, void* /*stream*/) {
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
