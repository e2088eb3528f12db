#pragma once

// The kernels that are written by hand, as csrc/device/*.cu, and that nvcc compiles during the build if it is there.

#include <string_view>

namespace nvfuser {

struct FixedKernel {
  const char* name;
  std::string_view text;
  /// It is empty if the build had no nvcc.
  std::string_view fatbin;
};

const FixedKernel& strided_copy_kernel();

/// What nvcc made of the kernel with this text, or nothing.
std::string_view embedded_fatbin(std::string_view text);
/// Returns a list such as "sm_80 sm_90 compute_90", which may be empty.
std::string_view embedded_architectures();

}  // namespace nvfuser
