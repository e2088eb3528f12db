// This prints a fusion as text.

#include <iostream>

#include "ir/fusion.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// A line for each node.
template <class Node>
std::string lines(const std::vector<Node*>& nodes, std::string_view indent = "  ") {
  std::string text;
  for (const Node* node : nodes) text += fmt::format("{}{}\n", indent, node->toString());
  return text;
}

std::string domain_line(std::string_view name, const Domain& domain) {
  std::vector<std::string> axes;
  for (const IterDomain* id : domain) axes.push_back(id->toString());
  return fmt::format("    {}: [{}]\n", name, fmt::join(axes, ", "));
}

std::string domains_of(const TensorView& tensor) {
  const Domain& logical = tensor.getLogicalDomain();
  const auto reached = [](std::string_view name, const Domain& from, const Domain& to) {
    return lines(transformsBetween(from, to), "      ") + domain_line(name, to);
  };
  std::string text = fmt::format("  {}\n", tensor.toString());
  if (tensor.hasRoot()) text += domain_line("root", tensor.getRootDomain());
  text += reached("logical", tensor.getMaybeRootDomain(), logical);
  if (tensor.hasAllocation()) text += reached("allocation", logical, tensor.getMaybeAllocationDomain());
  return text + reached("loop", logical, tensor.getLoopDomain());
}

}  // namespace

std::string Fusion::mathToString(bool from_outputs_only) const {
  std::string text = "Inputs:\n" + lines(inputs()) + "Outputs:\n";
  for (const Val* output : outputs()) {
    if (!getOutputAlias(output).hide_output) text += fmt::format("  {}\n", output->toString());
  }
  for (const auto& [value, input] : updates())
    text += fmt::format("  {} in place of {}\n", value->toString(), input->toString());
  const std::vector<Expr*> live = exprs();
  text += "Math:\n" + lines(live);
  if (from_outputs_only) return text;
  const std::unordered_set<const Expr*> printed(live.begin(), live.end());
  std::vector<Expr*> unused = exprsBetween({}, vals());
  std::erase_if(unused, [&](const Expr* expr) { return printed.contains(expr); });
  return text + "Unused:\n" + lines(unused);
}

std::string Fusion::transformsToString() const {
  std::string text = "Transforms:\n";
  for (const TensorView* tensor : allTvs()) text += domains_of(*tensor);
  return text;
}

std::ostream& Fusion::print(std::ostream& os, bool include_tensor_transforms) const {
  return os << toString() << (include_tensor_transforms ? transformsToString() : "");
}

void Fusion::print() const { print(std::cout) << std::flush; }

void Fusion::printMath(bool from_outputs_only) const { std::cout << mathToString(from_outputs_only) << std::flush; }

void Fusion::printTransforms() const { std::cout << transformsToString() << std::flush; }

std::string SegmentedFusion::toString() const {
  std::string text;
  for (const SegmentedGroup* group : groups_) {
    text += fmt::format("Group {}:\n  Inputs:\n{}  Outputs:\n{}  Math:\n{}", group->groupId(),
                        lines(group->inputs(), "    "), lines(group->outputs(), "    "), lines(group->exprs(), "    "));
  }
  return text;
}

}  // namespace nvfuser
