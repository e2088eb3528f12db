#include "ir/fusion.h"

#include <algorithm>
#include <cstdio>
#include <memory_resource>
#include <unordered_set>

#include "ir/require.h"

namespace nvfuser {

IrCloner Fusion::copy(const Fusion* from, Fusion* to) {
  IrCloner cloner;
  Fusion made;
  for (const auto& node : from->nodes_) {
    cloner.copies_[node.get()] = made.nodes_.emplace_back(node->shallowCopy()).get();
  }
  for (const auto& node : made.nodes_) node->relink(cloner);
  made.inputs_ = cloner.clone(from->inputs_);
  made.outputs_ = cloner.clone(from->outputs_);
  for (const auto& [value, input] : from->updates_) made.updates_.push_back({cloner.clone(value), cloner.clone(input)});
  made.names_ = from->names_;
  swap(made, *to);
  return cloner;
}

void swap(Fusion& a, Fusion& b) noexcept {
  std::swap(a.nodes_, b.nodes_);
  std::swap(a.inputs_, b.inputs_);
  std::swap(a.outputs_, b.outputs_);
  std::swap(a.updates_, b.updates_);
  std::swap(a.names_, b.names_);
  a.claimNodes();
  b.claimNodes();
}

void Fusion::claimNodes() noexcept {
  for (const auto& node : nodes_) node->fusion_ = this;
}

void Fusion::requireOwned(std::string_view op, const Val* val) const {
  NVF_REQUIRE(val, "{}: expected a tensor or a scalar, but got none", op);
  NVF_REQUIRE(val->fusion() == this, "{}: {} belongs to another fusion", op, val->toString());
}

void Fusion::adopt(std::unique_ptr<Statement> node) {
  node->fusion_ = this;
  if (auto* expr = dynamic_cast<Expr*>(node.get())) {
    link(expr);
    node->name_ = names_.exprs++;
  } else if (node->isA<TensorView>()) {
    node->name_ = names_.tensors++;
  } else {
    node->name_ = node->isA<IterDomain>() ? names_.axes++ : names_.scalars++;
  }
  nodes_.push_back(std::move(node));
}

void Fusion::link(Expr* expr) {
  for (const Val* input : expr->inputs()) requireOwned(expr->opName(), input);
  for (const Val* output : expr->outputs()) requireOwned(expr->opName(), output);
  for (Val* input : expr->inputs()) {
    if (input->uses_.empty() || input->uses_.back() != expr) input->uses_.push_back(expr);
  }
  for (Val* output : expr->outputs()) {
    if (Expr* replaced = output->definition_) {
      for (Val* input : replaced->inputs()) std::erase(input->uses_, replaced);
    }
    output->definition_ = expr;
  }
}

void Fusion::addInput(Val* input) {
  requireOwned("addInput", input);
  NVF_REQUIRE(!input->definition() && !input->value(), "addInput: {} is computed or constant, so it cannot be an input",
              input->toString());
  NVF_REQUIRE(!input->is_input_, "addInput: {} is an input already", input->toString());
  input->is_input_ = true;
  inputs_.push_back(input);
}

void Fusion::addOutput(Val* output) {
  requireOwned("add_output", output);
  NVF_REQUIRE(!output->isA<IterDomain>(), "add_output: expected a tensor or a scalar, but got an axis");
  outputs_.push_back(output);
}

void Fusion::addUpdate(Val* value, TensorView* input) {
  requireOwned("add_output", value);
  requireOwned("add_output", input);
  NVF_REQUIRE(input->isFusionInput() && !input->isCpuScalar(),
              "add_output: alias_input must be a tensor input of the fusion and not a CPU scalar, but got {}",
              input->toString());
  NVF_REQUIRE(value->isA<TensorView>() && value->as<TensorView>()->rank() == input->rank(),
              "add_output: expected a tensor of rank {} to write to {}, but got {}", input->rank(), input->toString(),
              value->toString());
  NVF_REQUIRE(std::ranges::count(updates_, input, &Update::input) == 0, "add_output: {} is written in place already",
              input->toString());
  updates_.push_back({value, input});
}

std::vector<Expr*> Fusion::exprs() const {
  std::vector<Val*> needed = outputs_;
  for (const Update& update : updates_) needed.push_back(update.value);
  return exprsBetween({}, needed);
}

std::vector<Val*> Fusion::vals() const {
  std::vector<Val*> found;
  for (const auto& node : nodes_) {
    if (node->isA<Val>() && !node->isA<IterDomain>()) found.push_back(node->as<Val>());
  }
  return found;
}

std::string Fusion::toString() const {
  std::string text = "Inputs:\n";
  for (const Val* input : inputs_) text += fmt::format("  {}\n", input->toString());
  text += "Outputs:\n";
  for (const Val* output : outputs_) text += fmt::format("  {}\n", output->toString());
  for (const auto& [value, input] : updates_)
    text += fmt::format("  {} in place of {}\n", value->toString(), input->toString());
  text += "Math:\n";
  for (const Expr* expr : exprs()) text += fmt::format("  {}\n", expr->toString());
  return text;
}

void Fusion::printMath() const { std::fputs(toString().c_str(), stdout); }

std::vector<Expr*> exprsBetween(const std::vector<Val*>& from, const std::vector<Val*>& to) {
  struct Visit {
    Expr* expr;
    size_t next_input;
  };
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::unordered_set<const Statement*> seen(from.begin(), from.end(), 0, &arena);
  std::vector<Visit> path;  // not recursion: a chain of ops may be far deeper than the stack
  const auto enter = [&](const Val* val) {
    Expr* definition = val->definition();
    if (definition && !seen.contains(val) && seen.insert(definition).second) path.push_back({definition, 0});
  };
  std::vector<Expr*> sorted;
  for (const Val* val : to) {
    enter(val);
    while (!path.empty()) {
      Visit& visit = path.back();
      if (visit.next_input < visit.expr->inputs().size()) {
        enter(visit.expr->input(visit.next_input++));
      } else {
        sorted.push_back(visit.expr);
        path.pop_back();
      }
    }
  }
  return sorted;
}

}  // namespace nvfuser
