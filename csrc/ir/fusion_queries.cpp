// The members of Fusion that walk its graph.

#include <algorithm>
#include <memory_resource>

#include "ir/fusion.h"
#include "support/require.h"

namespace nvfuser {
namespace {

/// Keeps the first of each.
std::vector<Val*> distinct(const std::vector<Val*>& vals) {
  std::unordered_set<const Val*> seen;
  std::vector<Val*> kept;
  for (Val* val : vals) {
    if (seen.insert(val).second) kept.push_back(val);
  }
  return kept;
}

std::vector<Val*> leaves_under(const std::vector<Val*>& vals) {
  std::vector<Val*> found;
  for (const Expr* expr : exprsBetween({}, vals))
    found.insert(found.end(), expr->inputs().begin(), expr->inputs().end());
  found.insert(found.end(), vals.begin(), vals.end());
  std::erase_if(found, [](const Val* val) { return val->definition() != nullptr; });
  return distinct(found);
}

std::vector<Val*> not_read_by(const std::vector<Expr*>& exprs, std::vector<Val*> vals) {
  std::unordered_set<const Val*> read;
  for (const Expr* expr : exprs) read.insert(expr->inputs().begin(), expr->inputs().end());
  std::erase_if(vals, [&](const Val* val) { return read.contains(val); });
  return vals;
}

bool is_known_empty(const Val* val) {
  return val->isA<TensorView>() && std::ranges::any_of(val->as<TensorView>()->dims(), [](const IterDomain* id) {
           return id->extent()->constantInt() == 0;
         });
}

}  // namespace

std::vector<Val*> Fusion::results() const {
  std::vector<Val*> found = outputs();
  for (const Update& update : updates()) found.push_back(update.value);
  return found;
}

std::vector<Expr*> Fusion::exprs() const { return exprsBetween({}, results()); }

std::vector<TensorView*> Fusion::allTvs() const {
  std::vector<Val*> candidates = inputs();
  std::ranges::copy(usedMathVals(), std::back_inserter(candidates));
  std::vector<TensorView*> tensors;
  for (Val* val : distinct(candidates)) {
    if (val->isA<TensorView>()) tensors.push_back(val->as<TensorView>());
  }
  return tensors;
}

std::vector<Val*> Fusion::inputsAndCreated() const {
  std::vector<Val*> found = inputs();
  for (const Expr* expr : exprs()) {
    if (std::ranges::none_of(expr->inputs(), &Val::isA<TensorView>))
      std::ranges::copy_if(expr->outputs(), std::back_inserter(found), &Val::isA<TensorView>);
  }
  return found;
}

std::vector<Val*> Fusion::getTerminatingOutputs() const { return not_read_by(exprs(), distinct(outputs())); }

std::vector<Val*> Fusion::inputsOf(Val* val) const {
  requireOwned("inputsOf", val);
  return leaves_under({val});
}

std::vector<Val*> Fusion::usedMathVals() const {
  std::vector<Val*> used = leaves_under(results());
  std::erase_if(used, [](const Val* val) { return val->isConst(); });
  for (const Expr* expr : exprs()) used.insert(used.end(), expr->outputs().begin(), expr->outputs().end());
  return used;
}

std::vector<Val*> Fusion::terminatingMathVals() const { return not_read_by(exprs(), usedMathVals()); }

std::unordered_set<Expr*> Fusion::unordered_uses(const Val* val) const {
  requireOwned("unordered_uses", val);
  std::unordered_set<Expr*> uses;
  for (Expr* expr : exprs()) {
    if (std::ranges::count(expr->inputs(), val) != 0) uses.insert(expr);
  }
  return uses;
}

Expr* Fusion::definition(const Val* val) const {
  requireOwned("definition", val);
  return val->definition();
}

void Fusion::validateInputs() const {
  for (const Val* leaf : leaves_under(results())) {
    NVF_REQUIRE(leaf->isConst() || leaf->isFusionInput(),
                "validateInputs: {} is neither an input of the fusion nor computed from its inputs", leaf->toString());
  }
}

bool Fusion::isStochastic() const {
  return std::ranges::any_of(exprs(), [](const Expr* expr) { return expr->kind() == OpKind::Random; });
}

bool Fusion::isNoOp() const {
  const auto is_forwarded_or_empty = [](const Val* val) { return val->isFusionInput() || is_known_empty(val); };
  const auto changes_nothing = [](const Update& each) {
    return each.value == each.input || is_known_empty(each.input);
  };
  return std::ranges::all_of(outputs(), is_forwarded_or_empty) && std::ranges::all_of(updates(), changes_nothing);
}

bool Fusion::hasDynamicTransform() const {
  return std::ranges::any_of(allTvs(), [](const TensorView* tensor) {
    return std::ranges::count(tensor->getLogicalDomain(), IterType::Symbolic, &IterDomain::getIterType) != 0;
  });
}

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
