#pragma once

#include <set>

#include "runtime/program.h"

namespace nvfuser {

/// Gathers the stages of one compilation that Options::dump names.
class Dump {
 public:
  enum class Stage : uint8_t {
    Fusion,
    Graph,
    LoopIr,
    Explanation,
    Kernel,
    FullSource,
    Ptx,
    Sass,
    Arguments,
    SourceFile
  };

  /// Every name that asks for a stage.
  static std::vector<std::string_view> names();

  explicit Dump(const std::set<std::string>& wanted) : wanted_(wanted) {}

  /// The first wanted name that asks for this stage, or null.
  const char* name_for(Stage stage) const;
  /// Calls `text` only if the stage is wanted.
  void add(Stage stage, const std::function<std::string()>& text);
  /// Adds what can be said of the finished program, and leaves it all there.
  void finish(Program& program, std::span<const Argument> arguments, const Target& target);

 private:
  const std::set<std::string>& wanted_;
  std::string text_;
};

}  // namespace nvfuser
