#include "compiler/alternatives.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "compiler/product_routes.h"
#include "plan/attention_plan.h"
#include "plan/matmul_plan.h"
#include "plan/product_plan.h"
#include "plan/propose.h"
#include "target/thresholds.h"

namespace nvfuser {
namespace {

template <class Candidate>
std::vector<std::string> names_of(const std::vector<Candidate>& candidates, size_t most = SIZE_MAX) {
  std::vector<std::string> names;
  for (const Candidate& each : candidates) {
    if (names.size() <= most && std::ranges::count(names, each.name()) == 0) names.push_back(each.name());
  }
  return {names.begin() + 1, names.end()};
}

bool has_kernel_of(const Draft& made, Family family) {
  return std::ranges::any_of(made.steps, [&](const Draft::Step& step) {
    return step.kernel && step.kernel->kind && step.kernel->kind->family == family;
  });
}

}  // namespace

std::vector<std::string> candidate_names(const Partitioned& fusion, const Draft::Step& step, const Target& target) {
  Constraints constraints = step.constraints.value();
  if (step.segments.size() > 1) constraints.bundle = size_of(fusion, step.segments);
  const Graph& graph = fusion.graph;
  const Segment& segment = fusion.parts.segments[step.segments[0]];
  switch (segment.form) {
    case Form::Sweeps:
      return names_of(candidates(graph, workload_of(fusion, segment, constraints), target, constraints));
    case Form::Product: {
      const ProductShape shape = plan_product(graph, fusion.parts, segment, target, constraints).shape;
      return names_of(product_candidates(shape, target, constraints), fitted::kTunedProducts);
    }
    case Form::Matmul: {
      const MatmulShape shape = plan_matmul(graph, fusion.parts, segment, target, constraints).shape;
      return names_of(matmul_candidates(shape, target, constraints), fitted::kTunedMatmuls);
    }
    case Form::Attention:
      return names_of(attention_candidates(attention_workload(graph, fusion.parts, segment), target, constraints));
  }
  NVF_UNREACHABLE();
}

std::vector<GraphAlternative> graph_alternatives(const Graph& bound, const Draft& made, const Options& options) {
  std::vector<GraphAlternative> all;
  // Any other policy is the user's, or saves memory.
  const size_t products = options.matmul_policy() == MatmulPolicy::WhereQuicker ? count_product_classes(bound) : 0;
  for (size_t number = 0; number < products; ++number) {
    for (const MatmulPolicy policy : {MatmulPolicy::Never, MatmulPolicy::WherePossible}) {
      all.push_back({fmt::format("product {} is {}", number, policy == MatmulPolicy::Never ? "the library's" : "ours"),
                     [=](Options& changed) { changed.graph_choices.product_policies[number] = policy; }});
    }
  }
  if (has_kernel_of(made, Family::InnerOuterReduction)) {
    all.push_back({"partial sums have more registers",
                   [](Options& changed) { changed.constraints.has_register_pressure = true; }});
    all.push_back({"column sums have their own kernel",
                   [](Options& changed) { changed.graph_choices.splits_column_sums = false; }});
  }
  if (has_kernel_of(made, Family::OuterReduction) || has_kernel_of(made, Family::PointwiseColumns))
    all.push_back({"nothing is reordered", [](Options& changed) { changed.graph_choices.may_reorder = false; }});
  return all;
}

std::string class_of(const Partitioned& fusion, const Draft::Step& step) {
  const Segment& first = fusion.parts.segments[step.segments[0]];
  std::string text = step.kernel ? step.kernel->compiled->text
                                 : fusion.graph[first.anchors[0].node].as<attributes::Library>().op->name;
  const auto rounded_up = [](int64_t size) { return std::bit_ceil(static_cast<uint64_t>(size)); };
  for (const size_t position : step.segments) {
    for (const Access& access : fusion.parts.segments[position].accesses) {
      const Node& tensor = fusion.graph[access.node];
      text += fmt::format("\n{} {}", static_cast<int>(tensor.dtype),
                          fmt::join(tensor.shape | std::views::transform(rounded_up), " "));
    }
  }
  return text;
}

}  // namespace nvfuser
