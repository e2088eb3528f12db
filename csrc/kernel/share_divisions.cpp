#include <algorithm>
#include <set>

#include "kernel/passes.h"
#include "support/require.h"

namespace nvfuser::kir {
namespace {

/// What lies inside a loop.
struct Contents {
  std::set<Symbol> names;
  std::vector<Index*> offsets;

  void note(Value& value) {
    if (value.buffer >= 0) offsets.push_back(&value.index);
    for (Value& operand : value.operands) note(operand);
  }

  void note(Block& block) {
    for (Statement& statement : block) {
      std::visit(Overloaded{[&](Let& let) {
                              if (let.dtype == DataType::Null) names.insert(let.name);
                              note(let.value);
                            },
                            [&](Store& store) {
                              offsets.push_back(&store.index);
                              note(store.value);
                            },
                            [&](VectorCopy& copy) { offsets.push_back(&copy.tensor_index); },
                            [&](Prefetch& asked) { offsets.push_back(&asked.index); },
                            [&](Evaluate& evaluate) { note(evaluate.call); },
                            [&](AsyncCopy& copy) {
                              note(copy.to);
                              note(copy.from);
                            },
                            [&](Loop& loop) {
                              names.insert(loop.counter);
                              note(loop.body);
                            },
                            [&](If& branch) {
                              note(branch.body);
                              note(branch.otherwise);
                            },
                            [](auto&) {}},
                 statement.node);
    }
  }

  /// The terms that have the same value all through the loop.
  Index fixed_part(const Index& offset) const {
    Index fixed;
    for (const Term& term : offset.terms()) {
      bool varies = false;
      Index(term).for_each_symbol([&](const Atom& atom) { varies |= names.contains(atom.symbol); });
      if (!varies) fixed += Index(term);
    }
    return fixed;
  }
};

void name_fixed_parts(Loop& loop, Block& before, int& count) {
  Contents contents{.names = {loop.counter}};
  contents.note(loop.body);
  std::vector<std::pair<Index, Index>> named;
  for (Index* offset : contents.offsets) {
    if (offset->is_affine()) continue;
    const Index fixed = contents.fixed_part(*offset);
    if (fixed.is_affine()) continue;
    auto found = std::ranges::find(named, fixed, &std::pair<Index, Index>::first);
    if (found == named.end()) {
      const std::string name = fmt::format("base_{}", count++);
      before.push_back({Let{name, index_value(fixed)}});
      found = named.emplace(named.end(), fixed, Index::symbol(name, fixed.range(), fixed.multiple()));
    }
    Index rest = found->second + offset->constant();
    for (const Term& term : offset->terms()) {
      if (contents.fixed_part(Index(term)) == 0) rest += Index(term);
    }
    *offset = rest;
  }
}

void share_in(Block& block, int& count) {
  for (auto statement = block.begin(); statement != block.end(); ++statement) {
    if (Loop* loop = statement->as<Loop>()) {
      Block before;
      name_fixed_parts(*loop, before, count);
      share_in(loop->body, count);
      statement = block.insert(statement, std::move_iterator(before.begin()), std::move_iterator(before.end())) +
                  std::ssize(before);
    } else if (If* branch = statement->as<If>()) {
      share_in(branch->body, count);
      share_in(branch->otherwise, count);
    }
  }
}

}  // namespace

Kernel share_divisions(Kernel kernel) {
  int count = 0;
  share_in(kernel.body, count);
  return kernel;
}

}  // namespace nvfuser::kir
