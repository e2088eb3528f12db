#include "support/subprocess.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/files.h"
#include "support/require.h"

namespace nvfuser {

namespace fs = std::filesystem;

TemporaryFolder::TemporaryFolder() {
  std::string pattern = fs::temp_directory_path() / "nvfuser-XXXXXX";
  NVF_REQUIRE(mkdtemp(pattern.data()), "cannot make the temporary folder {}", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  // It avoids remove_all: in a program that links torch 2.11, that name binds to a copy in libtorch that crashes.
  std::error_code ended;
  std::error_code ignored;
  for (fs::directory_iterator file(path_, ended); !ended && file != fs::end(file); file.increment(ended))
    fs::remove(file->path(), ignored);
  fs::remove(path_, ignored);
}

fs::path TemporaryFolder::write(const char* name, std::string_view contents) const {
  NVF_REQUIRE(write_file(path_ / name, contents), "cannot write to the temporary folder {}", path_.string());
  return path_ / name;
}

CommandResult run_command(std::vector<std::string> command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    if (!std::string_view(*variable).starts_with("LD_PRELOAD=")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  const TemporaryFolder folder;
  const fs::path log = folder / "log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {.error = {error, std::generic_category()}};
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {.succeeded = WIFEXITED(status) && WEXITSTATUS(status) == 0, .text = read_file(log)};
}

}  // namespace nvfuser
