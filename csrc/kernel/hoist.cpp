#include <algorithm>
#include <set>

#include "kernel/passes.h"

namespace nvfuser::kir {
namespace {

/// What a statement would lose by leaving a scope.
struct Scope {
  std::set<std::string, std::less<>> names;
  std::set<BufferId> written;
  /// Leaving a branch makes it run when it did not.
  bool is_branch = false;
};

bool can_leave(const Value& whole, const Scope& scope) {
  bool is_free = true;
  const auto check_symbol = [&](const Atom& atom) { is_free &= !scope.names.contains(atom.symbol.name()); };
  whole.walk([&](const Value& value) {
    if (value.kind == Value::Kind::Variable) is_free &= !scope.names.contains(value.text);
    if (scope.is_branch) is_free &= !value.has_effect && value.buffer < 0;
    is_free &= !scope.written.contains(value.buffer);
    value.index.for_each_symbol(check_symbol);
    value.condition.for_each_symbol(check_symbol);
  });
  return is_free;
}

void lift_lets(Block& body, Scope scope, Block& outside) {
  if (std::ranges::none_of(body, [](const Statement& statement) { return statement.as<Let>() != nullptr; })) return;
  for (const Statement& statement : body) {
    for_each_access(statement, [&](BufferId buffer, bool is_write) {
      if (is_write) scope.written.insert(buffer);
    });
  }
  Block staying;
  staying.reserve(body.size());
  for (Statement& statement : body) {
    const Let* let = statement.as<Let>();
    const bool leaves = let && can_leave(let->value, scope);
    if (let && !leaves) scope.names.insert(let->name);
    (leaves ? outside : staying).push_back(std::move(statement));
  }
  body = std::move(staying);
}

void hoist_from_loop(Loop loop, Block& outside) {
  // A serial loop may not run at all, like a branch.
  lift_lets(loop.body, {.names = {format_as(loop.counter)}, .is_branch = loop.kind == LoopKind::Serial}, outside);
  If* only = loop.body.size() == 1 ? loop.body[0].as<If>() : nullptr;
  Condition invariant;
  Condition varying;
  if (only && only->otherwise.empty()) {
    for (const Bound& bound : only->condition.bounds()) {
      (bound.index.mentions(loop.counter) ? varying : invariant) &= Condition::always_tested(bound);
    }
  }
  if (invariant.is_true()) {
    outside.push_back({std::move(loop)});
    return;
  }
  only->condition = varying;
  if (varying.is_true()) loop.body = Block(std::move(only->body));
  If around{invariant};
  hoist_from_loop(std::move(loop), around.body);
  outside.push_back({std::move(around)});
}

Block hoist_block(Block block) {
  if (std::ranges::none_of(block, &Statement::has_body)) return block;
  Block result;
  result.reserve(block.size());
  for (Statement& statement : block) {
    if (Loop* loop = statement.as<Loop>()) {
      loop->body = hoist_block(std::move(loop->body));
      hoist_from_loop(std::move(*loop), result);
      continue;
    }
    if (If* branch = statement.as<If>()) {
      branch->body = hoist_block(std::move(branch->body));
      branch->otherwise = hoist_block(std::move(branch->otherwise));
      if (!branch->separates_roles) lift_lets(branch->body, {.is_branch = true}, result);
    }
    result.push_back(std::move(statement));
  }
  return result;
}

}  // namespace

Kernel hoist(Kernel kernel) {
  kernel.body = hoist_block(std::move(kernel.body));
  return kernel;
}

}  // namespace nvfuser::kir
