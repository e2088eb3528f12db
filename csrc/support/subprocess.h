#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace nvfuser {

/// A folder of plain files, which goes when this does.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::filesystem::path operator/(const char* name) const { return path_ / name; }
  std::filesystem::path write(const char* name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

struct CommandResult {
  /// It is set if the command could not be started.
  std::error_code error;
  bool succeeded = false;
  /// Its standard output and error.
  std::string text;
};

/// No shell is involved.
CommandResult run_command(std::vector<std::string> command);

}  // namespace nvfuser
