#pragma once

#include "compiler/pipeline.h"

namespace nvfuser {

/// Turns drafts for one call's arguments into kernels that a device has loaded.
struct Loader {
  const Fusion& fusion;
  std::span<const Argument> arguments;
  Target target;
  Device& device;
  Host& host;

  /// Plans again wherever a kernel spills.
  Draft loaded_draft(Options options) const;
  /// Compiles and loads those that are still text, all at once.
  void load(std::span<Draft::Step* const> steps, const Options& options) const;
};

/// Whether a launch can have as many blocks as it needs.
bool fits_grid(const Program::Kernel& kernel);

}  // namespace nvfuser
