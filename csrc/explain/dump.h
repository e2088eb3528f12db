#pragma once

#include <set>

#include "runtime/program.h"

namespace nvfuser {

/// Gathers the stages of one compilation that Options::dump names.
class Dump {
 public:
  explicit Dump(const std::set<std::string>& wanted) : wanted_(wanted) {}

  /// Calls `text` only if one of `names` is wanted.
  void add(std::initializer_list<const char*> names, const std::function<std::string()>& text);
  /// Adds what can be said of the finished program, and leaves it all there.
  void finish(Program& program, std::span<const Argument> arguments, const Target& target);

 private:
  const std::set<std::string>& wanted_;
  std::string text_;
};

}  // namespace nvfuser
