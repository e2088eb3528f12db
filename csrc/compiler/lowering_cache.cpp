#include "compiler/lowering_cache.h"

#include <algorithm>
#include <cstring>

#include "lower/lower.h"
#include "support/require.h"
#include "support/stats.h"
#include "support/verifying.h"

namespace nvfuser {
namespace {

/// Gives the kernel's arguments the values of a replay.
kir::PrintedKernel with_values(kir::PrintedKernel kernel, std::span<const int64_t> values) {
  for (kir::Parameter& parameter : kernel.parameters) {
    for (size_t half = 0; half < parameter.steps.size(); ++half) {
      if (const uint32_t step = parameter.steps[half])
        std::memcpy(&parameter.fixed.bytes[half * sizeof(int64_t)], &values[step], sizeof(int64_t));
    }
  }
  return kernel;
}

}  // namespace

size_t LoweringCache::FormHash::operator()(const Outline::Form& form) const {
  const std::string_view bytes(reinterpret_cast<const char*>(form.words.data()), form.words.size() * sizeof(int64_t));
  const Choices& choices = form.choices;
  return hash_range(std::hash<std::string_view>()(bytes),
                    std::array{choices.columns.threads, choices.columns.unroll, choices.blocks_per_row});
}

kir::PrintedKernel LoweringCache::replayed_or_recorded(const Outline& outline, const Print& print) {
  const std::shared_ptr<const Variants> known = forms_.find(outline.form);
  for (const auto& variant : known ? std::span(*known) : std::span<const Variants::value_type>()) {
    if (const auto values = variant->trace.replay(outline.sizes)) {
      ++stats().replayed_lowerings;
      return with_values(variant->kernel, *values);
    }
  }
  const auto made = std::make_shared<Recorded>();
  made->trace = Trace::record(outline.sizes, [&](std::span<const Traced> sizes) {
    const auto [graph, plan] = filled_in(outline.form, sizes);
    made->kernel = print(kir::lower_without_grid(graph, plan));
  });
  Variants variants{made};
  if (known) std::copy_n(known->begin(), std::min(known->size(), kVariantsKept - 1), std::back_inserter(variants));
  forms_.assign(outline.form, std::make_shared<const Variants>(std::move(variants)));
  return made->kernel;
}

kir::PrintedKernel LoweringCache::printed(const Graph& graph, const Plan& plan, const Print& print) {
  const Outline outline = outline_of(graph, plan);
  kir::PrintedKernel kernel = replayed_or_recorded(outline, print);
  std::ranges::copy(grid_of(plan.work, plan), kernel.launch.grid.begin());
  for (kir::Parameter& parameter : kernel.parameters) {
    parameter.steps = {};
    if (parameter.kind == kir::Parameter::Kind::Tensor) parameter.source = outline.nodes[parameter.source];
  }
  NVF_ENSURE(!is_verifying() || kernel == print(kir::lower(graph, plan)));
  return kernel;
}

}  // namespace nvfuser
