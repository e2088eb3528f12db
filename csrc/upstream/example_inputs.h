#pragma once

#include <deque>
#include <functional>

#include "graph/arguments.h"

namespace nvfuser {

/// Arguments with no data, for looking at a fusion's kernels without a call.
struct ExampleInputs {
  ExampleInputs() = default;
  ExampleInputs(ExampleInputs&&) noexcept = default;

  std::vector<Argument> arguments;
  /// The sizes and strides that they borrow.
  std::deque<Shape> storage;
};

/// Makes up arguments as declared, trying several sizes for the unknown ones until the fusion binds to them and `use`,
/// if given, does not refuse them. If none will do, it reports the first refusal in the name of `op`.
ExampleInputs example_arguments(std::string_view op, const Fusion& fusion,
                                const std::function<void(std::span<const Argument>)>& use = nullptr);

}  // namespace nvfuser
