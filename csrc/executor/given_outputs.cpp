#include "executor/given_outputs.h"

#include <algorithm>

#include "graph/overlap.h"
#include "support/require.h"

namespace nvfuser {
namespace {

void require_shape(size_t position, const Argument& output, DataType dtype, std::span<const int64_t> sizes) {
  NVF_REQUIRE(output.dtype == dtype && std::ranges::equal(output.sizes, sizes),
              "output {}: expected a {} tensor of sizes {}, but got a {} tensor of sizes {}", position, dtype, sizes,
              output.dtype, output.sizes);
}

}  // namespace

GivenOutputs::GivenOutputs(const Program& program, std::span<const Argument> inputs,
                           const KernelArgumentHolder& outputs, int device, TensorHost& host)
    : host_(host), outputs_(outputs, "output") {
  const std::span<const Argument> given = outputs_.values();
  NVF_REQUIRE(given.size() == program.results.size(), "expected {} outputs or none, but got {}", program.results.size(),
              given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    const Argument& output = given[i];
    const Program::Operand& result = program.results[i];
    NVF_REQUIRE(output.is_tensor, "output {}: expected a tensor, but got a number", i);
    NVF_REQUIRE(output.device == device, "output {} is not on the device that the fusion runs on", i);
    NVF_REQUIRE(!output.is_copy, "output {} is a negated or conjugated view, which cannot be written", i);
    if (result.view) {
      require_shape(i, output, result.view->dtype, result.view->sizes);
    } else if (result.slot < program.argument_count) {
      if (output.handle == inputs[result.slot].handle) continue;
      require_shape(i, output, inputs[result.slot].dtype, inputs[result.slot].sizes);
    } else {
      const TensorLayout& layout = program.layouts[result.slot - program.argument_count];
      require_shape(i, output, layout.dtype, layout.sizes);
      if (has_layout(output, layout)) offered_.emplace(&layout, &output);
    }
    NVF_REQUIRE(!overlaps_itself(output), "output {} overlaps itself", i);
    for (size_t other = 0; other < inputs.size(); ++other) {
      NVF_REQUIRE(!shares_elements(output, inputs[other]),
                  "output {} overlaps input {}; to write over an input, use aliasOutputToInput", i, other);
    }
    for (size_t other = 0; other < i; ++other)
      NVF_REQUIRE(!shares_elements(output, given[other]), "output {} overlaps output {}", i, other);
  }
}

HostTensor GivenOutputs::allocate(const TensorLayout& layout, int device) {
  const auto found = offered_.find(&layout);
  if (found == offered_.end()) return host_.allocate(layout, device);
  HostTensor tensor = host_.share(found->second->handle);
  tensor.data = found->second->data;
  host_.mark_written(found->second->handle);
  return tensor;
}

std::vector<HostTensor> GivenOutputs::fill(std::vector<HostTensor> results) {
  for (size_t i = 0; const Argument& output : outputs_.values()) {
    HostTensor& result = results[i++];
    if (result.handle.get() == output.handle) continue;
    host_.copy(result.handle.get(), output.handle);
    result = host_.share(output.handle);
  }
  return results;
}

}  // namespace nvfuser
