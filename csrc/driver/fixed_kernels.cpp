#include "driver/fixed_kernels.h"

namespace nvfuser {
namespace {

constexpr char kCopyText[] = {
#include "strided_copy.cu.inc"
    0};
// The driver reads its header as 64-bit words.
alignas(16) constexpr char kCopyFatbin[] = {
#include "strided_copy.fatbin.inc"
    0};

}  // namespace

const FixedKernel& strided_copy_kernel() {
  static constexpr FixedKernel kKernel{"strided_copy", kCopyText, {kCopyFatbin, sizeof kCopyFatbin - 1}};
  return kKernel;
}

std::string_view embedded_fatbin(std::string_view text) {
  return text == strided_copy_kernel().text ? strided_copy_kernel().fatbin : "";
}

std::string_view embedded_architectures() { return NVFUSER_ARCHITECTURES; }

}  // namespace nvfuser
