#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

namespace nvfuser {

/// The result is empty if the file cannot be read.
inline std::string read_file(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(contents).str();
}

[[nodiscard]] inline bool write_file(const std::filesystem::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file << contents;
  file.close();
  return file.good();
}

}  // namespace nvfuser
