#include "ir/container.h"

#include <algorithm>

#include "ir/fusion.h"
#include "ir/size_limits.h"
#include "ir/well_formed.h"
#include "support/require.h"

namespace nvfuser {
namespace {

bool is_part_of(const TensorView& tensor, const Val* val) {
  Domain axes = tensor.getMaybeRootDomain();
  for (const Domain* end : {&tensor.getLogicalDomain(), &tensor.getLoopDomain(), &tensor.getMaybeAllocationDomain()}) {
    axes.insert(axes.end(), end->begin(), end->end());
    for (const Expr* transform : transformsBetween(tensor.getMaybeRootDomain(), *end)) {
      for (Val* made : transform->outputs()) axes.push_back(made->as<IterDomain>());
    }
  }
  return std::ranges::any_of(axes, [&](const IterDomain* id) { return id == val || id->extent() == val; });
}

}  // namespace

IrCloner IrContainer::copyNodes(const IrContainer& from) {
  IrCloner cloner;
  for (const auto& node : from.nodes_) {
    cloner.copies_[node.get()] = node->is_removed_ ? nullptr : nodes_.emplace_back(node->shallowCopy()).get();
  }
  for (const auto& node : nodes_) node->relink(cloner);
  names_ = from.names_;
  claimNodes();
  return cloner;
}

IrCloner IrContainer::identityCloner() const {
  IrCloner cloner;
  for (const auto& node : nodes_) cloner.copies_[node.get()] = node->is_removed_ ? nullptr : node.get();
  return cloner;
}

void IrContainer::swapNodes(IrContainer& other) noexcept {
  std::swap(nodes_, other.nodes_);
  std::swap(names_, other.names_);
  claimNodes();
  other.claimNodes();
}

void IrContainer::claimNodes() noexcept {
  for (const auto& node : nodes_) node->fusion_ = static_cast<Fusion*>(this);
}

bool IrContainer::inContainer(const Statement* node) const {
  return node && node->fusion() == this && !node->is_removed_;
}

void IrContainer::requireOwned(std::string_view op, const Statement* node) const {
  NVF_REQUIRE(node, "{}: expected a tensor or a scalar, but got none", op);
  NVF_REQUIRE(node->fusion() == this, "{}: {} belongs to another fusion", op, node->toString());
  NVF_REQUIRE(!node->is_removed_, "{}: {} has been removed from the fusion", op, node->toString());
}

void IrContainer::adopt(std::unique_ptr<Statement> node) {
  node->fusion_ = static_cast<Fusion*>(this);
  if (auto* expr = dynamic_cast<Expr*>(node.get())) {
    NVF_REQUIRE(names_.exprs < kMostExprs, "{}: a fusion has at most {} operations", expr->opName(), kMostExprs);
    link(expr);
    node->name_ = names_.exprs++;
  } else if (node->isA<TensorView>()) {
    node->name_ = names_.tensors++;
  } else {
    node->name_ = node->isA<IterDomain>() ? names_.axes++ : names_.scalars++;
  }
  nodes_.push_back(std::move(node));
}

void IrContainer::link(Expr* expr) {
  for (const Val* input : expr->inputs()) requireOwned(expr->opName(), input);
  for (const Val* output : expr->outputs()) {
    requireOwned(expr->opName(), output);
    NVF_REQUIRE(!output->isFusionInput() && !output->value(),
                "{}: {} is an input or a constant, so it cannot be defined", expr->opName(), output->toString());
  }
  require_well_formed(*expr);
  for (const Val* output : expr->outputs()) {
    if (output->definition_) removeExpr(output->definition_);
  }
  for (Val* output : expr->outputs()) output->definition_ = expr;
  for (Val* input : expr->inputs()) {
    if (input->uses_.empty() || input->uses_.back() != expr) input->uses_.push_back(expr);
  }
}

void IrContainer::removeExpr(Expr* expr) {
  NVF_REQUIRE(expr, "removeExpr: expected an expression, but got none");
  requireOwned("removeExpr", expr);
  if (expr->isTransform()) {
    const TensorView* tensor = tensorBuiltOn(expr->output(0));
    NVF_REQUIRE(!tensor, "removeExpr: {} makes axes of {}", expr->toString(), tensor->toString());
  }
  for (Val* input : expr->inputs()) std::erase(input->uses_, expr);
  for (Val* output : expr->outputs()) output->definition_ = nullptr;
  expr->is_removed_ = true;
}

const TensorView* IrContainer::tensorBuiltOn(const Val* val) const {
  for (const TensorView* tensor : nodesOf<TensorView>()) {
    if (is_part_of(*tensor, val)) return tensor;
  }
  return nullptr;
}

void IrContainer::removeWithExprs(Val* val) {
  if (val->definition_) removeExpr(val->definition_);
  while (!val->uses_.empty()) removeExpr(val->uses_.back());
  val->is_removed_ = true;
}

std::vector<TensorView*> IrContainer::tensors() const { return nodesOf<TensorView>(); }

std::vector<Val*> IrContainer::vals() const {
  std::vector<Val*> found = nodesOf<Val>();
  std::erase_if(found, [](const Val* val) { return val->isA<IterDomain>(); });
  return found;
}

}  // namespace nvfuser
