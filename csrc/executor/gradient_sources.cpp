#include "executor/gradient_sources.h"

#include <algorithm>

#include "ops/updates.h"

namespace nvfuser {
namespace {

bool is_differentiable(const Val* val) { return kindOf(val->dtype()) >= TypeKind::Floating; }

}  // namespace

GradientSources gradient_sources(const Fusion& fusion) {
  using Positions = GradientSources::Positions;
  std::unordered_map<const Val*, size_t> positions;
  std::unordered_map<const Val*, Positions> reach;
  for (size_t position = 0; const Val* input : fusion.inputs()) {
    if (is_differentiable(input)) reach[input] = {position};
    positions[input] = position++;
  }
  for (const Expr* expr : fusion.exprs()) {
    Positions sources;
    for (const Val* input : expr->inputs()) sources.insert(sources.end(), reach[input].begin(), reach[input].end());
    std::ranges::sort(sources);
    sources.erase(std::ranges::unique(sources).begin(), sources.end());
    for (const Val* output : expr->outputs()) {
      if (is_differentiable(output)) reach[output] = sources;
    }
  }
  GradientSources found;
  for (const auto& [value, input] : fusion.updates()) {
    if (is_differentiable(input) && latest_value(input) != value)
      found.writes.push_back({positions.at(input), reach[value]});
  }
  // An output that is a written input has that input's new value.
  for (const GradientSources::Write& write : found.writes) reach[fusion.inputs()[write.input]] = write.sources;
  for (const Val* output : fusion.outputs()) {
    if (!fusion.getOutputAlias(output).hide_output) found.outputs.push_back(reach[output]);
  }
  return found;
}

}  // namespace nvfuser
