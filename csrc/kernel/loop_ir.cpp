#include "kernel/loop_ir.h"

namespace nvfuser::kir {

void Value::walk(const std::function<void(const Value&)>& visit) const {
  visit(*this);
  for (const Value& operand : operands) operand.walk(visit);
}

Value constant(const PolymorphicValue& value, DataType dtype) {
  return {.kind = Value::Kind::Constant, .dtype = dtype, .constant = value};
}

Value dynamic_constant(Words words, DataType dtype) {
  return {.kind = Value::Kind::Constant, .dtype = dtype, .words = words, .is_dynamic = true};
}

Value index_value(Index index) { return {.kind = Value::Kind::Index, .index = std::move(index)}; }

Value size_value(std::string role, Traced size) {
  return {.kind = Value::Kind::Index, .text = std::move(role), .index = Number::dynamic(size)};
}

Value opaque_size(std::string role, Traced size) {
  Number number = size;
  number.is_dynamic = true;
  return {.kind = Value::Kind::Index, .text = std::move(role), .index = number};
}

Value test(Condition condition) {
  return {.kind = Value::Kind::Test, .dtype = DataType::Bool, .condition = std::move(condition)};
}

Value call(std::string text, DataType dtype, std::vector<Value> operands) {
  return {.kind = Value::Kind::Call, .dtype = dtype, .text = std::move(text), .operands = std::move(operands)};
}

Value apply(const ElementwiseOp& op, DataType dtype, std::vector<Value> operands) {
  std::string text = op.cuda_for(kindOf(operands.back().dtype));
  return call(std::move(text), dtype, std::move(operands));
}

Value convert(Value value, DataType dtype) {
  if (value.dtype == dtype) return value;
  return {.kind = Value::Kind::Convert, .dtype = dtype, .operands = {std::move(value)}};
}

std::string table_name(size_t number) { return "tables.cat" + std::to_string(number); }

void for_each_access(const Statement& statement, const std::function<void(BufferId, bool)>& visit) {
  const auto in_value = [&](const Value& whole) {
    whole.walk([&](const Value& value) {
      if (value.buffer >= 0) visit(value.buffer, value.has_effect);
    });
  };
  const auto in_block = [&](const Block& block) {
    for (const Statement& inner : block) for_each_access(inner, visit);
  };
  std::visit(Overloaded{
                 [&](const Declare& declare) { visit(declare.buffer, true); },
                 [&](const Let& let) { in_value(let.value); },
                 [&](const Store& store) {
                   in_value(store.value);
                   visit(store.buffer, true);
                 },
                 [&](const VectorCopy& copy) {
                   visit(copy.tensor, copy.is_store);
                   visit(copy.local, !copy.is_store);
                 },
                 [&](const Evaluate& evaluate) { in_value(evaluate.call); },
                 [&](const MbarrierInit& init) { visit(init.buffer, true); },
                 [&](const AsyncCopy& copy) {
                   visit(copy.queue, true);
                   visit(copy.to.buffer, true);
                   visit(copy.from.buffer, false);
                 },
                 [&](const TensorCopy& copy) {
                   visit(copy.tensor, false);
                   visit(copy.to, true);
                   visit(copy.mbarriers, true);
                 },
                 [&](const TensorStore& store) {
                   visit(store.from, false);
                   visit(store.tensor, true);
                   visit(store.queue, true);
                 },
                 [](ProxyFence) {},
                 [&](const Mbarrier& mbarrier) { visit(mbarrier.buffer, true); },
                 [&](const WgmmaFence& fence) { visit(fence.queue, true); },
                 [](SetRegisters) {},
                 [&](const CommitGroup& commit) { visit(commit.queue, true); },
                 [&](const WaitGroup& wait) { visit(wait.queue, true); },
                 [](const Prefetch&) {},
                 [](Barrier) {},
                 [](ClusterArrive) {},
                 [](ClusterWait) {},
                 [](WaitForPreviousKernel) {},
                 [](AdmitNextKernel) {},
                 [](Return) {},
                 [&](const Loop& loop) { in_block(loop.body); },
                 [&](const If& branch) {
                   in_block(branch.body);
                   in_block(branch.otherwise);
                 },
             },
             statement.node);
}

}  // namespace nvfuser::kir
